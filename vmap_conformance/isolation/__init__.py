"""The child process that evaluates ops, and what its death means."""
