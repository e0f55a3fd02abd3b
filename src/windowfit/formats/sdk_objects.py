"""Converts the values that the official SDKs accept to the JSON that they send, without importing the SDKs."""

from collections.abc import Iterator, KeysView, Mapping, ValuesView
from enum import Enum
from typing import Any

from windowfit.formats.json_fields import MalformedField
from windowfit.messages import Schema


def is_given(value: object) -> bool:
    """Return False for the SDKs' omission markers, `NOT_GIVEN` and `omit`."""
    return type(value).__name__ not in ("NotGiven", "Omit")


def materialize_iterator(value: Any) -> Any:
    """Return an iterator or a dictionary view as a list, and any other `value` unchanged."""
    return list(value) if isinstance(value, Iterator | KeysView | ValuesView) else value


def convert_sdk_objects(value: Any) -> Any:
    """Return a copy of `value` with SDK objects as dictionaries and lists. Functions and classes are unchanged."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: convert_sdk_objects(item) for key, item in value.items() if is_given(item)}
    if isinstance(value, list | tuple | Iterator):
        return [convert_sdk_objects(item) for item in value]
    if not hasattr(type(value), "model_dump") or _is_gemini_file(value):
        return value
    if any(base.__module__.startswith("google.genai") for base in type(value).__mro__):
        # `model_dump` fails on the functions and classes that a Gemini config may contain.
        return {key: convert_sdk_objects(item) for key, item in value if item is not None}
    excluded_fields = getattr(value, "__api_exclude__", None)
    return value.model_dump(mode="json", exclude_unset=True, by_alias=True, exclude=excluded_fields)


def _is_gemini_file(value: object) -> bool:
    """Return whether `value` is an uploaded file, which the SDK sends as a part and not as its own fields."""
    return type(value).__module__ == "google.genai.types" and type(value).__name__ == "File"


def build_class_schema(response_class: Any, path: str) -> Schema:
    """Return the JSON schema of a class that was passed to an SDK's `parse` method in the field `path`."""
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return Schema(getattr(response_class, "__name__", ""), "", TypeAdapter(response_class).json_schema())
    except PydanticUserError, NameError, SyntaxError, TypeError:
        raise MalformedField(path, "should be an object, or a class that has a JSON schema") from None
