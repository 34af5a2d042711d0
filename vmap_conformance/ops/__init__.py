"""The things under test, and their samples."""
