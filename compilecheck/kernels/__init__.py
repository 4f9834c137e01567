"""Intercepts, varies and replays one call of a kernel, and works out the contract that it shows."""
