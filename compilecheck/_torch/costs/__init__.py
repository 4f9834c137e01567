"""Measures where the time of compiled code goes, as torch itself shows it."""
