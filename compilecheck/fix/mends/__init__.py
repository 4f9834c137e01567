"""One module for each kind of change. Each proposes steps for a cause, the best first."""
