"""Each transform beside the slow reference that it must equal."""
