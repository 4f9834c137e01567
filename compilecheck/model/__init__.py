"""Frozen data that the other parts pass to each other, and its JSON. Standard library only."""
