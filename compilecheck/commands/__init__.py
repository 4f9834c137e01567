"""One module for each command: a request goes in, and a report comes out."""
