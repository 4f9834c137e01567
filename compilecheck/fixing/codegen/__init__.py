"""Reads and edits the user's source files."""
