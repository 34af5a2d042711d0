"""Shrinks a fault, finds its line, tries remedies and writes a script that shows it."""
