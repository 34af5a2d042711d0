"""Decides one case: each oracle gives a value and its error, and one inequality compares."""
