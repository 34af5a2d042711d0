"""Decides one case: a strict comparison, then a table of named excuses."""
