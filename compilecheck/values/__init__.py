"""Walks, copies and compares nested values."""
