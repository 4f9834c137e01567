"""Defines the frozen data that the other parts exchange, and its JSON. It uses only the standard library."""
