"""The target with its calls and its state, and the ways to run it uncompiled. The other probes build on it."""
