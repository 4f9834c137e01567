"""These rules report graph breaks, with one finding for each cause at each of the user's lines."""

from .classify import KINDS
from .findings import findings

__all__ = ["KINDS", "findings"]
