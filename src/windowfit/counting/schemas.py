"""Renders tool definitions and response schemas as the text that a model reads.

A schema is user data and can have any shape, so a keyword is used only if its value has the expected type.
"""

import json
import marshal
from collections.abc import Callable
from typing import Any, NamedTuple

from windowfit.cache import MemoizingCache
from windowfit.errors import InvalidInput

# `$ref`s can double a schema at each level. Beyond these limits a reference is rendered by name and not expanded.
_MAX_EXPANSION_COUNT = 2_000
_MAX_EXPANDED_CHARACTERS = 1_000_000
_MAX_EXPANSION_DEPTH = 32
# The last version without object references, with which the bytes would depend on the identity of the values.
_MARSHAL_VERSION = 2
_HIDDEN_KEYWORDS = frozenset({"required", "additionalProperties", "default", "minimum", "maximum", "maxItems"})
_SCHEMA_MAP_KEYWORDS = frozenset({"properties", "$defs", "definitions"})
_TYPESCRIPT_TYPES = {
    "string": "string",
    "number": "number",
    "boolean": "boolean",
    "array": "array",
    "object": "object",
    "null": "null",
    "integer": "number",
}

_encode_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
encode_spaced_json: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False, default=str).encode


class FunctionOutline(NamedTuple):
    """The properties of a function definition by which Gemini's count is estimated."""

    text: str
    """The names, descriptions and values, without any syntax."""
    property_count: int
    nested_object_count: int


type _RenderedType = tuple[str, str]
"""The comment lines and the expression of a TypeScript type. A `NamedTuple` is slower to create."""


def minify_json(text: str) -> str:
    """Return `text` without the whitespace that JSON allows, or unchanged if it is not JSON."""
    try:
        return _encode_compact_json(json.loads(text))
    except ValueError, RecursionError:
        return text


def _memoize_by_content[T](render: Callable[[str, str, Any], T]) -> Callable[[str, str, Any], T]:
    """Memoise `render(name, description, schema)` by the content of its arguments.

    The result raises `InvalidInput` if `schema` is too deep or is not JSON. marshal builds a key much faster than JSON.
    """
    results: MemoizingCache[bytes, T] = MemoizingCache(lambda key: render(*marshal.loads(key)))

    def render_cached(name: str, description: str, schema: Any) -> T:
        arguments = (name, description, schema)
        try:
            try:
                key = marshal.dumps(arguments, _MARSHAL_VERSION)
            except ValueError:  # Values such as enums, which an SDK also converts to plain JSON.
                key = marshal.dumps(json.loads(_encode_compact_json(arguments)), _MARSHAL_VERSION)
            return results[key]
        except (RecursionError, ValueError, TypeError) as error:
            raise InvalidInput(f"The schema of {name!r} is nested too deeply, or is not JSON.") from error

    return render_cached


@_memoize_by_content
def render_json(name: str, description: str, parameters: Any) -> str:
    """Return a definition as a JSON object."""
    return encode_spaced_json({"name": name, "description": description, "parameters": parameters or {}})


@_memoize_by_content
def render_outline(name: str, description: str, parameters: Any) -> FunctionOutline:
    """Return the outline of a Gemini function."""
    words = [name, description]
    property_count = 0
    object_count = 0
    stack = [parameters]
    while stack:
        value = stack.pop()
        if isinstance(value, dict):
            if properties := _get_keyword(value, "properties", dict):
                property_count += len(properties)
                object_count += 1
                stack += [*properties, *properties.values()]
            stack += [item for key, item in value.items() if key not in ("properties", "title")]
        elif isinstance(value, list | tuple):
            stack += value
        elif value is not None and not isinstance(value, bool):
            words.append(str(value))
    return FunctionOutline(" ".join(filter(None, words)), property_count, nested_object_count=max(object_count - 1, 0))


@_memoize_by_content
def render_typescript(name: str, description: str, parameters: Any) -> str:
    """Return an OpenAI function declaration.

    It starts with the end of the previous line, which can share a token with its comment.
    """
    signature = "()"
    if _get_keyword(parameters, "properties", dict):
        comment, expression = _TypeScriptRenderer(parameters).render_schema(parameters)
        signature = f"(_: {comment}{expression})"
    return f";\n\n{_render_comment(description)}type {name} = {signature} => any"


@_memoize_by_content
def render_response_format(name: str, description: str, schema: Any) -> str:
    """Return OpenAI's section for a response schema. Non-ASCII characters of `schema` are escaped there."""
    schema_json = json.dumps(_remove_hidden_keywords(schema), separators=(",", ":"), default=str)
    return f"# Response Formats\n\n## {name}\n\n{_render_comment(description)}{schema_json}"


def _remove_hidden_keywords(schema: Any) -> Any:
    """Return a response schema without the keywords that OpenAI enforces but does not show to the model."""
    if isinstance(schema, list):
        return [_remove_hidden_keywords(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    visible: dict[Any, Any] = {}
    for keyword, value in schema.items():
        if keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):  # Its keys are names, not keywords.
            visible[keyword] = {name: _remove_hidden_keywords(item) for name, item in value.items()}
        elif keyword not in _HIDDEN_KEYWORDS:
            visible[keyword] = _remove_hidden_keywords(value)
    return visible


def _get_keyword(schema: Any, keyword: str, expected_type: type) -> Any:
    """Return `schema[keyword]` if it is an `expected_type`, or else an empty value of that type."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, expected_type) else expected_type()


def _render_comment(text: str) -> str:
    return "".join(f"// {line}\n" for line in map(str.strip, text.split("\n")) if line)


def _render_schema_comment(schema: Any) -> str:
    comments = (_render_comment(_get_keyword(schema, keyword, str)) for keyword in ("title", "description"))
    return "//\n".join(filter(None, comments))


def _render_union(members: list[_RenderedType]) -> str:
    if len(members) > 1 and any(comment for comment, _ in members):
        return "".join(f"\n{comment} | {expression}" for comment, expression in members)
    return " | ".join(expression for _, expression in members)


class _TypeScriptRenderer:
    """Renders the subschemas of `root_schema` as TypeScript types, and enforces the limits on `$ref` expansion."""

    def __init__(self, root_schema: Any) -> None:
        self._root_schema = root_schema
        self._reference_stack: list[str] = []
        self._expansion_count = 0
        self._expanded_characters = 0

    def render_schema(self, schema: Any) -> _RenderedType:
        if reference := _get_keyword(schema, "$ref", str):
            target_comment, expression = self._expand_reference(reference)
            return _render_schema_comment(schema) or target_comment, expression
        return _render_schema_comment(schema), self._render_expression(schema)

    def _render_expression(self, schema: Any) -> str:
        if values := _get_keyword(schema, "enum", list):
            return " | ".join(map(_encode_compact_json, values))
        if isinstance(schema, dict) and "const" in schema:
            return _encode_compact_json(schema["const"])
        for keyword in ("anyOf", "oneOf", "allOf"):
            if subschemas := _get_keyword(schema, keyword, list):
                return _render_union([self.render_schema(subschema) for subschema in subschemas])
        if type_names := _get_keyword(schema, "type", list):
            comment = _render_schema_comment(schema)  # Each member of the union repeats it.
            expressions = [self._render_type(name, schema) for name in _TYPESCRIPT_TYPES if name in type_names]
            return _render_union([(comment, expression) for expression in expressions])
        type_name = _get_keyword(schema, "type", str)
        if not type_name and _get_keyword(schema, "properties", dict):
            type_name = "object"
        return self._render_type(type_name, schema)

    def _render_type(self, type_name: str, schema: Any) -> str:
        if type_name == "array":
            comment, expression = self.render_schema(_get_keyword(schema, "items", dict))
            if comment or "\n" in expression:
                return f"Array<\n{comment}{expression}\n>"
            return f"{expression}[]"
        if type_name == "object" and _get_keyword(schema, "properties", dict):
            return self._render_object(schema)
        return _TYPESCRIPT_TYPES.get(type_name, "any")

    def _render_object(self, schema: Any) -> str:
        required_names = set(map(str, _get_keyword(schema, "required", list)))
        lines = []
        for name, property_schema in schema["properties"].items():
            comment, expression = self.render_schema(property_schema)
            optional_marker = "" if name in required_names else "?"
            line = f"{comment}{name}{optional_marker}: {expression},"
            if isinstance(property_schema, dict) and "default" in property_schema:
                line += f" // default: {_encode_compact_json(property_schema['default'])}"
            lines.append(line)
        single_line = " ".join(lines)
        if "// " in single_line:
            return "{\n" + "\n".join(lines) + "\n}"
        return "{ " + single_line.removesuffix(",") + " }"

    def _expand_reference(self, reference: str) -> _RenderedType:
        _, *segments = reference.split("/")
        if (
            reference in self._reference_stack
            or len(self._reference_stack) >= _MAX_EXPANSION_DEPTH
            or self._expansion_count >= _MAX_EXPANSION_COUNT
            or self._expanded_characters >= _MAX_EXPANDED_CHARACTERS
        ):
            return "", segments[-1] if segments else "any"
        target = self._root_schema
        for segment in segments:
            key = segment.replace("~1", "/").replace("~0", "~")  # JSON Pointer escapes.
            target = _get_keyword(target, key, dict)
        self._expansion_count += 1
        self._reference_stack.append(reference)
        comment, expression = self.render_schema(target)
        self._reference_stack.pop()
        self._expanded_characters += len(comment) + len(expression)
        return comment, expression
