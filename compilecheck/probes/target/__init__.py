"""Holds the target with its calls and its state, and runs it uncompiled. The other probes build on it."""
