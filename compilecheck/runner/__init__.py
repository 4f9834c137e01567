"""Starts workers and holds them to their limits. A crash or a hang becomes an event."""
