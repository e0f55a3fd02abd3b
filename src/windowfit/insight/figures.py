"""Creates and saves matplotlib figures."""

import os
from pathlib import Path
from typing import Any

from windowfit.errors import InvalidSetting, require_extra

_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
_DOTS_PER_INCH = 150


def create_figure(path: str | os.PathLike[str]) -> Any:
    """Return an empty matplotlib figure. Raise if the suffix of `path` is unsupported or matplotlib is missing."""
    if Path(path).suffix.lower() not in _IMAGE_SUFFIXES:
        raise InvalidSetting(f"Cannot plot to {path}. Use one of the suffixes {', '.join(_IMAGE_SUFFIXES)}.")
    with require_extra("plot", "Drawing a plot"):
        from matplotlib.figure import Figure
    return Figure(layout="constrained")


def save_figure(figure: Any, path: str | os.PathLike[str]) -> None:
    """Write `figure` to `path`, and create its directory if necessary."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=_DOTS_PER_INCH)
