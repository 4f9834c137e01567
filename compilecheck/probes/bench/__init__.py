"""Timing a target, and measuring where its time goes."""
