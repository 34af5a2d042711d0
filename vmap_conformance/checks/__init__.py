"""The transforms, their references, and the cases that each check puts to them."""
