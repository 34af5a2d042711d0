"""The sweep as a pytest suite."""
