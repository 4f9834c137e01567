"""The probes that `fix` runs on its drafts."""
