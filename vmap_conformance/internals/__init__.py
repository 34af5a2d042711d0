"""Every use of private torch API. `tests/internals` holds the contract for each."""
