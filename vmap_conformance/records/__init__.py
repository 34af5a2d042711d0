"""Plain records and their file formats. Nothing here imports torch."""
