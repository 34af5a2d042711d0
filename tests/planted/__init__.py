"""Batching rules with planted faults, each beside its correct twin. Load with `--import`."""
