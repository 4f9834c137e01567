"""Holds the probes that `fix` runs on the original code and on its drafts."""
