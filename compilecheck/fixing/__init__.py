"""Plans edits, tries them on copies, and proves the result."""
