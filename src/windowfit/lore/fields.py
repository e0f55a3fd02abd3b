"""Validation of dataclass fields against their annotations, and formatting of names for messages."""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, cast

from pydantic import Field, GetPydanticSchema, TypeAdapter, ValidationError

type NonNegativeInt = Annotated[int, Field(ge=0)]
type FieldPath = tuple[int | str, ...]

SHORT_NAME_CHARS = 40
DEFAULT_NAME_CHARS = 80
BOOK_LABEL_CHARS = 200
_MAX_VALUE_CHARS = 40
# The zero-width joiners and the ideographic space occur in ordinary text, although `str.isprintable` rejects them.
_ALLOWED_NONPRINTABLE = "\u200c\u200d\u3000"


def validate_as(stored_type: Any) -> GetPydanticSchema:
    """Return an annotation that validates and stores a field as `stored_type`, such as a `Sequence` as a tuple."""
    return GetPydanticSchema(lambda _, get_schema: get_schema(stored_type))


def format_path(path: FieldPath) -> str:
    """Return `path` in the form `books[0].name`."""
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).lstrip(".")


@cache
def _get_field_adapters(dataclass_type: type) -> list[tuple[str, TypeAdapter[Any]]]:
    return [(field.name, TypeAdapter(cast(Any, field.type))) for field in dataclasses.fields(dataclass_type)]


def validate_fields(
    instance: Any, error_type: type[Exception], describe_field: Callable[[FieldPath], str] = format_path
) -> None:
    """Replace each field of the dataclass `instance` with its validated value.

    Raise `error_type` for the first invalid field. `describe_field` returns the field's name for the message.
    """
    for name, adapter in _get_field_adapters(instance.__class__):
        try:
            object.__setattr__(instance, name, adapter.validate_python(getattr(instance, name)))
        except ValidationError as error:
            details = error.errors(include_url=False)[0]
            field_name = describe_field((name, *details["loc"]))
            requirement = details["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            raise error_type(f"{field_name} is {_describe_value(details['input'])}, but {requirement}.") from None


def _describe_value(value: object) -> str:
    if isinstance(value, str | float | int | None):
        return repr(value)[:_MAX_VALUE_CHARS]
    return f"a {type(value).__name__}"


def escape_for_display(text: str, max_chars: int = DEFAULT_NAME_CHARS) -> str:
    """Return untrusted `text` truncated to `max_chars`, with line breaks and terminal control characters escaped."""
    if len(text) > max_chars:
        text = text[: max_chars - 1] + "…"
    return "".join(char if char.isprintable() or char in _ALLOWED_NONPRINTABLE else ascii(char)[1:-1] for char in text)
