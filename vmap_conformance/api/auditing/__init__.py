"""Watches the transforms of a running program."""
