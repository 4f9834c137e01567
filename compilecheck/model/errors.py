"""Defines the error for a request that cannot be carried out as written."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """Something in the request is wrong; the message names it."""


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the valid spelling closest to `word`, whatever its letter case."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.6)
    return by_lower_case[matches[0]] if matches else None


def advice(word: str, choices: Iterable[str], *, most: int = 12) -> str:
    """Return a sentence for an error about `word` that suggests the nearest choice, or else lists the choices."""
    choices = list(choices)
    if match := nearest(word, choices):
        return f"Did you mean `{match}`?"
    if not choices:
        return ""
    return f"Choose from {', '.join(choices[:most])}{', ...' if len(choices) > most else '.'}"


def choose(what: str, word: str, choices: Iterable[str]) -> str:
    """Return `word` if it is one of `choices`, and raise `UsageError` otherwise."""
    choices = list(choices)
    if word not in choices:
        raise UsageError(f"unknown {what} `{word}`. {advice(str(word), choices, most=20)}")
    return word


class CannotAdapt(RuntimeError):
    """Adapted code cannot be compiled, or has broken the contract that it was compiled with."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"compilecheck.adapt cannot compile `{name}`: {reason}.")
