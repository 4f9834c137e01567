"""Wording that the worker and the command share."""

from collections.abc import Sequence


def joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))
