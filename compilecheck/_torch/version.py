"""Says which torch releases the hooks are written for."""

import re

import torch

from ..model.errors import UsageError

OLDEST = (2, 7)
NEWEST_TESTED = (2, 16)


def release(version: str) -> tuple[int, int]:
    """Return the major and minor version, so that a vendor's `2.7.0a0+git1234` counts as 2.7."""
    major, minor = re.findall("[0-9]+", version)[:2]
    return int(major), int(minor)


def require_supported() -> None:
    if release(torch.__version__) < OLDEST:
        raise UsageError(f"torch {torch.__version__} is too old; {OLDEST[0]}.{OLDEST[1]} or newer is needed.")


def is_newer_than_tested() -> bool:
    return release(torch.__version__) > NEWEST_TESTED
