"""Compiles the target under each backend, and compares it with the uncompiled run."""
