"""Finds the graph breaks of a target."""
