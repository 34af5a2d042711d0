"""Every use of private torch API. `tests/_torch` holds the contract for each."""
