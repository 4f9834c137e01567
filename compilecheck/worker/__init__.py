"""The worker is the child process that loads a target and its inputs, runs the probes, and writes events."""
