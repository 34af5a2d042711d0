"""Checking one function from Python."""
