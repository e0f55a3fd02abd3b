"""Generates JSON samples from the request types of the official SDKs, with every field and every member of a union."""

import enum
import types
from collections import abc
from functools import cache
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from typing_extensions import is_typeddict

PLACEHOLDER = "x"
"""The value of each string field that is not a literal."""
_SCALAR_SAMPLES = {str: PLACEHOLDER, bytes: PLACEHOLDER, int: 1, float: 1.0, bool: False}


@cache
def _get_fields(typed_dict):
    return get_type_hints(typed_dict, include_extras=True)


def generate_samples(annotation, parents=()):
    """Return samples that together have each variant at each depth. Response models and recursion are omitted."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Required, NotRequired):
        return generate_samples(arguments[0], parents)
    if origin in (Union, types.UnionType):
        return [sample for member in arguments for sample in generate_samples(member, parents)]
    if origin is Literal:
        return list(arguments)
    if origin in (dict, abc.Mapping) or annotation is object:
        return [{}]
    if origin is not None and arguments:
        return [[sample] for sample in generate_samples(arguments[0], parents)]
    if is_typeddict(annotation):
        return [] if annotation in parents else _generate_objects(annotation, (*parents, annotation))
    if isinstance(annotation, enum.EnumType):
        return [member.value for member in annotation]
    return [_SCALAR_SAMPLES[annotation]] if annotation in _SCALAR_SAMPLES else []


def _generate_objects(typed_dict, parents):
    samples_by_key = {key: generate_samples(field, parents) for key, field in _get_fields(typed_dict).items()}
    base = {key: samples[0] for key, samples in samples_by_key.items() if samples}
    variants = [base | {key: sample} for key, samples in samples_by_key.items() for sample in samples[1:]]
    return [base, *variants]


def find_placeholders(value, path=(), owner_type=""):
    """Yield the path of each placeholder in `value`, with the `type` of the nearest object that has one."""
    if isinstance(value, dict):
        owner_type = value.get("type", owner_type)
        for key, item in value.items():
            yield from find_placeholders(item, (*path, key), owner_type)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from find_placeholders(item, (*path, index), owner_type)
    elif value == PLACEHOLDER:
        yield path, owner_type


def replace_at_path(value, path, replacement):
    """Return a copy of `value` with `replacement` at `path`."""
    if not path:
        return replacement
    key, *remainder = path
    copy = value.copy()
    copy[key] = replace_at_path(value[key], remainder, replacement)
    return copy
