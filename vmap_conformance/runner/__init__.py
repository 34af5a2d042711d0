"""Runs one op under one check and turns what happened into a result."""
