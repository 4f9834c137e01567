"""Run code and record what happened. Probes emit events and never judge them."""
