"""Nested records that are kept as they are written: YAML, and JSON that is numbered, cut off or malformed."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from windowfit.fitting.text.shortening.blocks import NO_PARENT, BlockTree, is_closing_line, measure_indentation
from windowfit.fitting.text.shortening.columns import MIN_RECORDS, RecordSummary
from windowfit.fitting.text.shortening.kinds.prose import InlinePart
from windowfit.fitting.text.shortening.lines import MAX_UNIT_LINES, LinePart, Lines
from windowfit.fitting.text.shortening.structure import Part, Structure, Unit

_MAX_SMALL_BLOCK_LINES = 12
_MAX_IDENTITY_LINES = 2
_MAX_NAME_CHARACTERS = 30
_MAX_FIELD_SOURCE_CHARACTERS = 4000
_MAX_INLINE_RECORD_CHARACTERS = 4000

_FIELD = re.compile(
    r"""(?<![\w-])([A-Za-z_][\w.-]{0,40}+)(?:["']?(?:: ?|=)[ \t]*+(?:"([^"\n]*)"|'([^'\n]*)'|([^\s,{}\[\]][^\n,}]*))"""
    r"|>([^<]+)</)"
)
_RECORD_SHAPE = re.compile(r"\s*(-(?=\s)|\{|<[\w:.-]+)")
_NAME = re.compile(r"[^\W\d][\w.-]*")
_FIRST_RECORD = re.compile(r"""\[\s*(\{\s*["']\w+["']\s*:|\w+\(\w+=)""")


def split_indented_records(structure: Structure, lines: Lines) -> LinePart:
    part = LinePart(structure, lines)
    tree = BlockTree(measure_indentation(lines.contents, nests_list_items=True))
    part.summaries += add_records(structure, part.pieces, lines.contents, tree)
    return part


def split_inline_records(structure: Structure, text: str) -> Part | None:
    """Split a list of records on one line, such as cut-off JSON or a Python `repr`. Return None if there is none."""
    first_record = _FIRST_RECORD.search(text, 0, _MAX_INLINE_RECORD_CHARACTERS)
    if first_record is None:
        return None
    opening = first_record.group(1)
    head, *tails = text.split(opening)
    texts = [head, *[opening + tail for tail in tails]]
    if len(tails) < MIN_RECORDS or max(map(len, texts)) > _MAX_INLINE_RECORD_CHARACTERS:
        return None
    part = InlinePart(structure, texts)
    records = [range(piece, piece + 1) for piece in part.pieces]
    structure.units += [Unit(pieces, position) for position, pieces in enumerate(records)]
    structure.status.append(part.pieces.start)
    part.summaries.append(RecordSummary(structure, records[1:], map(_parse_fields, texts[1:])))
    return part


def add_records(structure: Structure, pieces: range, texts: Sequence[str], tree: BlockTree) -> list[Part]:
    """Add units for the blocks of `tree`, whose lines are `texts` and `pieces`. Return a summary of each list."""
    for piece, parent in zip(pieces, tree.parents, strict=True):
        if parent != NO_PARENT:
            structure.add_dependencies(piece, [pieces[parent]])

    def get_pieces(index: int) -> range:
        return pieces[index : tree.stops[index]]

    def get_fields(index: int) -> dict[str, str]:
        return _parse_fields("".join(texts[index : min(tree.stops[index], index + 4 * MAX_UNIT_LINES)]))

    summaries: list[Part] = []
    pending = [(NO_PARENT, 0)]
    for parent, level in pending:
        children = list(tree.iter_children(parent))
        records = _find_records(children, texts, tree, get_fields)
        if records:
            name = _NAME.search(texts[parent], 0, _MAX_NAME_CHARACTERS) if parent != NO_PARENT else None
            record_pieces = list(map(get_pieces, records))
            fields = map(get_fields, records)
            summaries.append(RecordSummary(structure, record_pieces, fields, name.group() if name else ""))
        record_set = set(records)
        for child in children:
            block = get_pieces(child)
            if len(block) > 1 and is_closing_line(texts[tree.stops[child] - 1]):
                structure.add_dependencies(block.start, [block[-1]])
            if child in record_set:
                structure.add_dependencies(block.start, block[:_MAX_IDENTITY_LINES])
            else:
                structure.outline.append((level, block[:1]))
            if len(block) > (2 * MAX_UNIT_LINES if child in record_set else _MAX_SMALL_BLOCK_LINES):
                pending.append((child, level + 1))
                block = block[:1]
            structure.units.append(Unit(block, child))
    return summaries


def _find_records(
    children: Sequence[int], texts: Sequence[str], tree: BlockTree, get_fields: Callable[[int], dict[str, str]]
) -> list[int]:
    """Return the children that have the most common shape, if there are enough of them to be a list of records."""
    if len(children) < MIN_RECORDS:
        return []
    shapes: dict[int, str] = {}
    for child in children:
        if shape := _RECORD_SHAPE.match(texts[child]):
            shapes[child] = shape.group(1)
        elif tree.stops[child] > child + 1:  # The entries of a mapping are alike if they start with the same field.
            shapes[child] = next(iter(get_fields(child)), "")
    for common_shape, count in Counter(filter(None, shapes.values())).most_common(1):
        if count >= MIN_RECORDS:
            return [child for child, shape_name in shapes.items() if shape_name == common_shape]
    return []


def _parse_fields(text: str) -> dict[str, str]:
    """Return the first value of each `key: value`, `key="value"` and `<key>value</key>` in `text`."""
    fields: dict[str, str] = {}
    for name, *spellings in _FIELD.findall(text, 0, _MAX_FIELD_SOURCE_CHARACTERS):
        fields.setdefault(name, "".join(spellings).strip())
    return fields
