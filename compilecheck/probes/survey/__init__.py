"""Records the calls that a program makes to a package's kernels, and loads them again."""
