"""Makes the index of names, by watching the ops and modules of the installed torch run."""
