"""An op's calls, with different data for each lane, and the edge cases made from them."""
