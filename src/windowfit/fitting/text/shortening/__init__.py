"""Shortens any text: detect its kind, split it into units, rank them for a query, pack them, and render the excerpt."""

from windowfit.fitting.text.shortening.pipeline import is_structured, shorten_text
from windowfit.fitting.text.shortening.structure import OMITTED

__all__ = ["OMITTED", "is_structured", "shorten_text"]
