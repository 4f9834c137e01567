"""Holds wording that the worker and the command share."""

from collections.abc import Sequence

_KEPT_AT_EACH_END = 500


def joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), *parts[-1:])))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def as_tuple(names: Sequence[str]) -> str:
    return "(" + ", ".join(f'"{name}"' for name in names) + "," * (len(names) == 1) + ")"


def duration(seconds: float) -> str:
    unit, size = next((scale for scale in (("s", 1), ("ms", 1e-3)) if seconds >= 0.9995 * scale[1]), ("us", 1e-6))
    return f"{_three_digits(seconds / size)} {unit}"


def amount_of_memory(size: int) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next((f"{_three_digits(size / scale)} {unit}" for unit, scale in units if size >= scale), f"{size} B")


def _three_digits(number: float) -> str:
    return f"{number:.0f}" if number >= 99.95 else f"{number:.3g}"


def first_few(names: list[str], most: int) -> str:
    """Join the names. If there are more than `most`, the last place says how many are left out."""
    return joined(names if len(names) <= most else [*names[: most - 1], f"{len(names) - most + 1} more"])


def gist(message: str) -> str:
    """Return an error's first paragraph on one line, with the next one if it only introduces that.

    torch often names the cause last, so a very long text loses its middle and not its end.
    """
    first, *others = message.strip().split("\n\n")
    text = " ".join(" ".join([first, *others[: first.rstrip().endswith(":")]]).split())
    return text if len(text) <= 2 * _KEPT_AT_EACH_END else f"{text[:_KEPT_AT_EACH_END]} ... {text[-_KEPT_AT_EACH_END:]}"
