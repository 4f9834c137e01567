"""Reads what a project configures: settings, ignore comments, the baseline, and which findings fail."""
