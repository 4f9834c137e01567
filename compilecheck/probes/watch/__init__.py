"""Records the compiles that a program or a test session makes itself."""
