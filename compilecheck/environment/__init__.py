"""Gathers facts from metadata, files, tools and pasted text, without judging them or importing torch or triton."""
