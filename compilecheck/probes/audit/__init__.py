"""Runs experiments on the custom ops that a target calls. `trials.py` lists them in order."""
