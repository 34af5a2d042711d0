"""Formats records for people. Nothing here runs an op."""
