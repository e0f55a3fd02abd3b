"""What every kind of text is split into. It depends on neither the query nor the budget.

A piece is the smallest text that is kept or omitted: a line, a sentence or a JSON value. A unit is a run of pieces that
is ranked as one: a record, a definition, a hunk or an event. A part renders a selection of its pieces.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

OMITTED = "[omitted]"
"""Replaces a text of which nothing fits."""

type PieceSelection = Container[int]


class Part(Protocol):
    """A text, or a section of one, that has been split into pieces."""

    def render_excerpt(self, selection: PieceSelection) -> str:
        """Return the pieces in `selection`, with a marker for each gap."""

    def condense_text(self) -> str:
        """Return all the content in its shortest lossless form."""


class Unit(NamedTuple):
    pieces: range
    fill_order: int
    """Units that nothing else selects fill the rest of the budget, lowest first."""
    heading: int | None = None
    """A piece whose words also describe this unit, such as the header of its file."""


class Highlight(NamedTuple):
    """Pieces that are worth keeping although the query may not match them: a failure, a rare or an extreme value."""

    salience: float
    """About 1 for a clear anomaly, and 0.1 for the mere maximum of a column."""
    pieces: Sequence[int]
    column_name: str = ""
    """The highlight ranks higher if the query names this."""
    is_divisible: bool = False
    """Whether `pieces` are ordered best first, and some of them are better than none."""


class Definition(NamedTuple):
    name: str
    pieces: range


class ProsePassage(NamedTuple):
    """Sentences that the evidence model scores together. They are the pieces from `start` on."""

    title: str
    sentences: tuple[str, ...]
    start: int


@dataclass(slots=True)
class Structure:
    """The pieces of one text, including those of the texts nested in it. All integers are indexes into `pieces`."""

    pieces: list[str] = field(default_factory=list)
    dependencies: dict[int, Sequence[int]] = field(default_factory=dict)
    """For a piece, the pieces without which it would mislead. Dependencies are transitive, and may be mutual."""
    units: list[Unit] = field(default_factory=list)
    """They do not overlap."""
    passages: list[ProsePassage] = field(default_factory=list)
    definitions: list[Definition] = field(default_factory=list)
    highlights: list[Highlight] = field(default_factory=list)
    status: list[int] = field(default_factory=list)
    """Short pieces about the whole text, such as an exit code or a total. The most important is first."""
    outline: list[tuple[int, Sequence[int]]] = field(default_factory=list)
    """Pieces that show what the text consists of, each with a level. Lower levels are kept first."""

    def add_pieces(self, texts: Iterable[str]) -> range:
        """Append `texts`, and return their indexes."""
        start = len(self.pieces)
        self.pieces.extend(texts)
        return range(start, len(self.pieces))

    def add_piece(self, text: str) -> int:
        self.pieces.append(text)
        return len(self.pieces) - 1

    def add_dependencies(self, piece: int, required_pieces: Iterable[int]) -> None:
        self.dependencies[piece] = (*self.dependencies.get(piece, ()), *required_pieces)


type TextSplitter = Callable[[Structure, str], Part]
"""Adds a nested text of any kind to a structure."""


@dataclass(frozen=True, slots=True)
class JoinedParts:
    """Consecutive sections of different kinds, such as JSON and the status line after it."""

    parts: Sequence[Part]

    def render_excerpt(self, selection: PieceSelection) -> str:
        return "\n".join(part.render_excerpt(selection) for part in self.parts)

    def condense_text(self) -> str:
        return "\n".join(part.condense_text() for part in self.parts)


def iter_runs(pieces: range, selection: PieceSelection) -> Iterator[tuple[bool, range]]:
    """Yield each maximal run of `pieces` that is selected or omitted, and whether it is selected."""
    start = pieces.start
    is_selected = start in selection
    for piece in pieces:
        if (piece in selection) != is_selected:
            yield is_selected, range(start, piece)
            start = piece
            is_selected = not is_selected
    if pieces:
        yield is_selected, range(start, pieces.stop)
