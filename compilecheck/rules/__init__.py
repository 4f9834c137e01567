"""The rules are pure functions from events and facts to findings. Each has one module, which also documents it."""
