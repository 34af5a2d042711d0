"""Looking at a running program, and at the installed torch."""
