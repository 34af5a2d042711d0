"""Repairs of derivative formulas. docs/derivative-rules.md says when each is active."""
