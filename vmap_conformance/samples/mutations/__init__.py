"""Edge cases made from an op's ordinary samples. `table` lists them all."""
