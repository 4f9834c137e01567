"""What a stretch of a pytest session is for, which decides whose graphs it may use."""

import enum


class Purpose(enum.Enum):
    WARMING = enum.auto()
    """An import, or a fixture that several tests share, makes graphs that those tests may count on."""
    TESTING = enum.auto()
    COUNTING = enum.auto()
    """A test that limits its recompiles must make its own graphs, apart from those that were warmed for it."""
