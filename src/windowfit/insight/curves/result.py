"""`Curve`, the result of a run, and its file."""

import json
import os
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from windowfit.cache import MEGABYTE
from windowfit.errors import InvalidInput
from windowfit.insight.curves.measurements import FILE_FORMAT_VERSION, CurveData

DEFAULT_RUNS_DIRECTORY = Path(".windowfit", "curves")
"""The default directory of result files."""
_MAX_FILE_BYTES = MEGABYTE


class Curve(CurveData):
    """The measurements at each budget, and the recommendation. `str(curve)` is a text report."""

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the curve to `path` atomically, so that a failure leaves an existing file intact."""
        import click

        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with click.open_file(os.path.abspath(path), "w", encoding="utf-8", atomic=True) as file:
            file.write(json.dumps(self.to_dict(), indent=2) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Return the curve in the file `path`. Raise `InvalidInput` if it is unreadable, malformed or too new."""
        try:
            with open(path, "rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
            if len(content) > _MAX_FILE_BYTES:
                raise ValueError("it is larger than 1 MB")
            fields = json.loads(content)
            if not isinstance(fields, dict) or type(fields.get("format")) is not int:
                raise ValueError("it has no `format`")
            if fields["format"] == FILE_FORMAT_VERSION:
                return cls.model_validate(fields)
        except OSError as error:
            raise InvalidInput(f"{path} cannot be read ({error.strerror}). Check the path.") from None
        except ValidationError as error:
            first_error = error.errors()[0]
            field_path = ".".join(map(str, first_error["loc"]))
            raise InvalidInput(
                f"{path} is a damaged run ({field_path}: {first_error['msg']}). Run the curve again."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{path} is not a result file of `windowfit curve` ({error}).") from None
        raise InvalidInput(
            f"{path} has format {fields['format']}, and this version reads {FILE_FORMAT_VERSION}. Upgrade windowfit."
        )

    def __str__(self) -> str:
        from windowfit.insight.curves.plot import format_curve

        return format_curve(self)

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the curve to a PNG, SVG or PDF file. This needs the `plot` extra."""
        from windowfit.insight.curves.plot import save_plot

        save_plot(self, path)


def load_saved_runs(directory: str | os.PathLike[str] = DEFAULT_RUNS_DIRECTORY) -> tuple[list[Curve], dict[str, str]]:
    """Return the curves in `directory`, newest first, and an error message for each JSON file that fails to load."""
    curves = []
    errors_by_file_name = {}
    for path in sorted(filter(Path.is_file, Path(directory).glob("*.json"))):
        try:
            curves.append(Curve.load(path))
        except InvalidInput as error:
            errors_by_file_name[path.name] = str(error)
    return sorted(curves, key=lambda curve: curve.created, reverse=True), errors_by_file_name
