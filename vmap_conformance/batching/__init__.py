"""How samples are put into batches."""
