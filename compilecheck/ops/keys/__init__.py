"""Decides when two Python values are equal for a builder, a hoisted function or a graph cache."""
