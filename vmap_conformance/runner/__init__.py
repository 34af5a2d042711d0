"""Runs the cases of an op under a check, in a child process that may die."""
