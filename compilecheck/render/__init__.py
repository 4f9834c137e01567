"""Renders a report as text, in each output format."""
