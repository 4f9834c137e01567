"""Holds one module for each command, which takes a request and returns a report."""
