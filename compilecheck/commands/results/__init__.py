"""Turns the events of a run into its result."""
