"""Shrinks a fault, says what makes it pass, and writes its script."""
