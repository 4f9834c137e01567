"""Reading and editing source with libcst."""
