"""Runs the cases of one op under one check, and adds their rulings up to a result."""
