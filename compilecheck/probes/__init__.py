"""Runs code and records what happened. Probes emit events and never judge them."""
