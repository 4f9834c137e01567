"""Start workers and hold them to their limits. A crash or a hang becomes an event."""
