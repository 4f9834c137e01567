"""The child process: loads a target and its inputs, runs the probes, and writes down events."""
