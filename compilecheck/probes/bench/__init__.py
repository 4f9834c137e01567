"""Times a target, and measures where its time goes."""
