"""An op's calls, with different data for each lane, and edge cases derived from them."""
