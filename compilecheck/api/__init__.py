"""Defines `check`, `bench` and `fix`, which run the commands from Python."""
