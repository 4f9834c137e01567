"""From samples of real calls to an op's contract."""
