"""JSON and JSON Lines. An excerpt is valid JSON of the same shape, and a long string is shortened by its own kind."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from windowfit.fitting.text.markup import escape_surrogates
from windowfit.fitting.text.shortening.columns import MIN_RECORDS, RecordSummary
from windowfit.fitting.text.shortening.structure import (
    JoinedParts,
    Part,
    PieceSelection,
    Structure,
    TextSplitter,
    Unit,
)

_MAX_ATOMIC_CHARACTERS = 240
"""A shorter value is kept or omitted whole."""
_MAX_IDENTITY_CHARACTERS = 100
"""The leading members of an object, up to this length, identify it and come with any other member."""
_MAX_IDENTITY_MEMBERS = 3
_MAX_DEPTH = 40
_MAX_RECORD_MEMBERS = 40
"""An object with more members is a mapping of keys to records."""
_MAX_FIELD_DEPTH = 3
_MIN_PASSAGE_CHARACTERS = 80
_MAX_START_ATTEMPTS = 4
_HEAD_CHARACTERS = 2000

# Python would respell numbers such as 1.10 and 1e400, so they pass through it as strings with this prefix.
_NUMBER_PREFIX = "\0\1number:"
_ENCODED_NUMBER = re.compile(r'"\\u0000\\u0001number:(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)"')
_VALUE_START = re.compile(r'(?m)(?:^|[>:])[ \t]*(?=\{\s*"|\[\s*[\[{"\d])')
_WHITESPACE = re.compile(r"\s*")
_TITLE_KEYS = ("title", "name", "heading", "subject")


def _parse_float(spelling: str) -> float | str:
    number = float(spelling)
    return number if repr(number) == spelling else _NUMBER_PREFIX + spelling


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raise `ValueError` for a duplicate key, so that the value is shortened as text and loses no member unmarked."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("The object has a duplicate key.")
    return members


_decode_value = json.JSONDecoder(parse_float=_parse_float, object_pairs_hook=_build_object).raw_decode
_encode_value = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def _serialize_value(value: Any) -> str:
    text = _encode_value(value)
    if "\\u0000" in text:
        text = _ENCODED_NUMBER.sub(r"\1", text)
    return escape_surrogates(text)


def split_json(structure: Structure, text: str, split_nested: TextSplitter) -> Part | None:
    """Split `text` if most of it is a JSON value or a sequence of them. Return None if it is not."""
    starts = [match.end() for match in _VALUE_START.finditer(text, 0, _HEAD_CHARACTERS)]
    for start in list(dict.fromkeys([_skip_whitespace(text, 0), *starts]))[:_MAX_START_ATTEMPTS]:
        values, stop = _decode_values(text, start)
        prefix, suffix = text[:start].strip(), text[stop:].strip()
        if values and len(prefix) + len(suffix) < stop - start:
            break
    else:
        return None

    parts = [_split_frame(structure, prefix, split_nested)] if prefix else []
    builder = _NodeBuilder(structure, split_nested)
    if len(values) == 1:
        parts.append(builder.build_root(values[0]))
    else:
        parts.append(_JsonLines(builder.build_container(values, prefix="", parent=None, depth=0)))
    if suffix:
        parts.append(_split_frame(structure, suffix, split_nested))
    return JoinedParts(parts)


def _split_frame(structure: Structure, text: str, split_nested: TextSplitter) -> Part:
    start = len(structure.pieces)
    part = split_nested(structure, text)
    if len(text) <= _MAX_ATOMIC_CHARACTERS:
        structure.status += range(start, len(structure.pieces))
    return part


def _skip_whitespace(text: str, offset: int) -> int:
    match = _WHITESPACE.match(text, offset)
    return match.end() if match else offset


def _decode_values(text: str, offset: int) -> tuple[list[Any], int]:
    """Return the consecutive objects and arrays at `offset`, or the one string there, and the offset of their end."""
    values: list[Any] = []
    while text.startswith(("{", "[") if values else ("{", "[", '"'), offset):
        try:
            value, stop = _decode_value(text, offset)
        except ValueError, RecursionError:
            break
        values.append(value)
        offset = _skip_whitespace(text, stop)
    return values, offset


@dataclass(frozen=True, slots=True)
class _Atom:
    """A value that is not divided. `text` includes its key, as the texts of all nodes do."""

    piece: int
    text: str

    def render_excerpt(self, selection: PieceSelection) -> str:
        return self.text

    def condense_text(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class _LongString:
    piece: int
    prefix: str
    content: Part

    def render_excerpt(self, selection: PieceSelection) -> str:
        return self.prefix + _serialize_value(self.content.render_excerpt(selection))

    def condense_text(self) -> str:
        return self.prefix + _serialize_value(self.content.condense_text())


@dataclass(frozen=True, slots=True)
class _Container:
    piece: int
    prefix: str
    is_object: bool
    children: Sequence[_Node]
    summary: RecordSummary | None
    marks_each_gap: bool
    """False if the order of the children means nothing, so that one marker can stand for all gaps."""
    table_records: Sequence[dict[str, Any]]
    """The values of the children, if this is an array of records. Otherwise it is empty."""

    def render_excerpt(self, selection: PieceSelection) -> str:
        return self._enclose_items(self.iter_items(selection))

    def iter_items(self, selection: PieceSelection) -> Iterator[str]:
        omitted_count = 0
        for is_selected, children in groupby(self.children, lambda child: child.piece in selection):
            if is_selected:
                yield from [child.render_excerpt(selection) for child in children]
                continue
            count = len(list(children))
            omitted_count += count
            if self.marks_each_gap and count < len(self.children):
                yield f'"… {count} omitted"'
        if omitted_count and (self.summary or not self.marks_each_gap or omitted_count == len(self.children)):
            noun = "keys" if self.is_object else "items"
            description = f"{omitted_count} of {len(self.children)} {noun} omitted"
            if self.summary:
                description = self.summary.describe_omission(selection)
            yield f'"…":{_serialize_value(description)}' if self.is_object else _serialize_value(f"… {description}")

    def condense_text(self) -> str:
        return self._enclose_items(self.condense_items())

    def condense_items(self) -> list[str]:
        """Return the children. Of records that have the same keys, only the values follow a header."""
        if not self.table_records:
            return [child.condense_text() for child in self.children]
        columns = list(self.table_records[0])
        header = {"…": "repeated keys omitted; each array below has the values of these columns", "columns": columns}
        rows = [list(record.values()) if list(record) == columns else record for record in self.table_records]
        return list(map(_serialize_value, [header, *rows]))

    def _enclose_items(self, items: Iterable[str]) -> str:
        text = ",".join(items)
        return f"{self.prefix}{{{text}}}" if self.is_object else f"{self.prefix}[{text}]"


type _Node = _Atom | _LongString | _Container


@dataclass(frozen=True, slots=True)
class _JsonLines:
    records: _Container

    def render_excerpt(self, selection: PieceSelection) -> str:
        return "\n".join(self.records.iter_items(selection))

    def condense_text(self) -> str:
        return "\n".join(self.records.condense_items())


class _NodeBuilder:
    """Adds JSON values to a structure. The piece of a container or a long string is its key and its delimiters."""

    def __init__(self, structure: Structure, split_nested: TextSplitter) -> None:
        self._structure = structure
        self._split_nested = split_nested

    def build_root(self, value: Any) -> _Node:
        if isinstance(value, str):
            return self._build_string(value or " ", prefix="", parent=None, title="")
        return self.build_container(value, prefix="", parent=None, depth=0)

    def build_container(self, value: Any, prefix: str, parent: int | None, depth: int) -> _Container:
        structure = self._structure
        piece = self._add_piece(prefix + "[],", parent)
        is_object = isinstance(value, dict)
        values = list(value.values()) if is_object else value
        prefixes = [f"{_serialize_value(key)}:" for key in value] if is_object else [""] * len(values)
        is_collection = not is_object or len(values) > _MAX_RECORD_MEMBERS or _has_uniform_records(values)
        passage_count = len(structure.passages)

        # The atoms come first, so that those of a record are consecutive pieces.
        nodes: dict[int, _Node] = {}
        for index, (child_prefix, child) in enumerate(zip(prefixes, values, strict=True)):
            text = _serialize_atom(child, depth)
            if text is not None:
                nodes[index] = _Atom(self._add_piece(f"{child_prefix}{text},", piece), child_prefix + text)
        atom_pieces = range(piece + 1, len(structure.pieces))
        records = {index: range(node.piece, node.piece + 1) for index, node in nodes.items()}
        if is_collection:
            structure.units += [Unit(pieces, index) for index, pieces in records.items()]
        else:
            self._add_record(piece, atom_pieces, is_root=parent is None)

        title = next((value[key] for key in _TITLE_KEYS if isinstance(value.get(key), str)), "") if is_object else ""
        for index, child in enumerate(values):
            if index in nodes:
                continue
            if isinstance(child, str):
                nodes[index] = self._build_string(child, prefixes[index], piece, title[:_MAX_ATOMIC_CHARACTERS])
            else:
                nodes[index] = self.build_container(child, prefixes[index], piece, depth + 1)
            records[index] = _get_record_pieces(nodes[index])
            structure.outline.append((1 + depth + is_collection, [nodes[index].piece]))

        has_passages = 2 * (len(structure.passages) - passage_count) >= len(values) > 0
        summary = None
        if is_collection and len(values) >= MIN_RECORDS and not has_passages:
            summary = RecordSummary(
                structure, [records[index] for index in range(len(values))], map(_flatten_record, values)
            )
        children = [nodes[index] for index in range(len(values))]
        marks_each_gap = not is_object and not has_passages
        table_records = values if not is_object and _has_uniform_records(values) else []
        return _Container(piece, prefix, is_object, children, summary, marks_each_gap, table_records)

    def _add_record(self, piece: int, atom_pieces: range, *, is_root: bool) -> None:
        structure = self._structure
        structure.units.append(Unit(range(piece, atom_pieces.stop), len(structure.units)))
        if is_root:  # The short members of the top-level object are its envelope: a status, a total, a cursor.
            structure.status += sorted(atom_pieces, key=lambda atom: len(structure.pieces[atom]))
            return
        length = 0
        for atom in atom_pieces[:_MAX_IDENTITY_MEMBERS]:
            length += len(structure.pieces[atom])
            if length <= _MAX_IDENTITY_CHARACTERS:
                structure.add_dependencies(piece, [atom])

    def _build_string(self, text: str, prefix: str, parent: int | None, title: str) -> _LongString:
        structure = self._structure
        piece = self._add_piece(prefix + '"",', parent)
        passage_count = len(structure.passages)
        status_count = len(structure.status)
        content = self._split_nested(structure, text)
        for inner_piece in range(piece + 1, len(structure.pieces)):
            structure.add_dependencies(inner_piece, [piece])
        for index in range(passage_count, len(structure.passages)):
            passage = structure.passages[index]
            structure.passages[index] = passage._replace(title=passage.title or title)
        if parent is not None and parent in structure.dependencies:  # The status of one record is not that of all.
            del structure.status[status_count:]
        return _LongString(piece, prefix, content)

    def _add_piece(self, text: str, parent: int | None) -> int:
        piece = self._structure.add_piece(text)
        if parent is not None:
            self._structure.dependencies[piece] = (parent,)
        return piece


def _serialize_atom(value: Any, depth: int) -> str | None:
    """Return `value` as JSON, or None if it should be divided."""
    if depth < _MAX_DEPTH:
        if isinstance(value, dict | list) and len(value) > _MAX_ATOMIC_CHARACTERS // 2:
            return None
        if _is_passage(value) or (isinstance(value, dict) and any(map(_is_passage, value.values()))):
            return None
    text = _serialize_value(value)
    is_divisible = isinstance(value, str | dict | list) and text[0] in '"{[' and depth < _MAX_DEPTH
    return None if is_divisible and len(text) > _MAX_ATOMIC_CHARACTERS else text


def _is_passage(value: Any) -> bool:
    """Return whether `value` is a string of whole sentences. It is ranked as prose even if it is short."""
    return isinstance(value, str) and len(value) >= _MIN_PASSAGE_CHARACTERS and value.endswith((".", "。", "।"))


def _get_record_pieces(node: _Node) -> range:
    """Return the piece of `node`, and those of its atoms unless it is a collection."""
    if isinstance(node, _Container) and node.is_object and node.summary is None:
        return range(node.piece, node.piece + 1 + sum(isinstance(child, _Atom) for child in node.children))
    return range(node.piece, node.piece + 1)


def _has_uniform_records(values: Sequence[Any]) -> bool:
    if len(values) < MIN_RECORDS or not all(isinstance(value, dict) for value in values):
        return False
    return 2 * sum(value.keys() == values[0].keys() for value in values) > len(values)


def _flatten_record(value: Any, path: str = "", depth: int = 0) -> dict[str, str]:
    """Return the scalars of a record by their dotted paths."""
    if not isinstance(value, dict | list):
        return {path or "value": _format_scalar(value)}
    fields = {}
    if isinstance(value, list) and depth:
        fields[f"{path} length"] = str(len(value))
    elif depth < _MAX_FIELD_DEPTH:
        members = value.items() if isinstance(value, dict) else enumerate(value[:_MAX_RECORD_MEMBERS])
        for key, member in members:
            member_path = f"{path}.{key}" if path else str(key)
            if isinstance(member, dict | list):
                fields |= _flatten_record(member, member_path, depth + 1)
            else:
                fields[member_path] = _format_scalar(member)
    return fields


def _format_scalar(value: Any) -> str:
    if isinstance(value, str):
        return value.removeprefix(_NUMBER_PREFIX)
    return _encode_value(value) if value is None or isinstance(value, bool) else str(value)
