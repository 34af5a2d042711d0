"""Repairs of derivative formulas. docs/batch-rules.md lists them."""
