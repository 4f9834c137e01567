"""Infers what an op must declare, and its fake, from samples of real calls."""
