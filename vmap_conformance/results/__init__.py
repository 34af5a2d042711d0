"""Results, expect files and run logs. Nothing here imports torch."""
