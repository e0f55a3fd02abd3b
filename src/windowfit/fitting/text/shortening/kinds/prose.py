"""Prose and Markdown. A piece is a whole sentence, and the evidence model ranks it within its paragraph."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise

from windowfit.fitting.text.shortening.columns import RecordSummary
from windowfit.fitting.text.shortening.fragments import split_at_delimiters
from windowfit.fitting.text.shortening.lines import LinePart, Lines, is_status_line
from windowfit.fitting.text.shortening.structure import Part, PieceSelection, ProsePassage, Structure, Unit, iter_runs
from windowfit.relevance.text.dependencies import find_dependencies, get_heading_level
from windowfit.relevance.text.sentences import MAX_SENTENCE_CHARACTERS, split_sentences

_GAP = "[… omitted]"
_MAX_PASSAGE_SENTENCES = 24
_MIN_PASSAGE_CHARACTERS = 200
"""A shorter paragraph is scored together with the next one."""
_MAX_CODE_BLOCK_CHARACTERS = 1200
_PARAGRAPH_LEVEL = 4
"""The outline level of the first sentence of a paragraph. A heading has its own level."""
_SPREAD_BITS = 20
_MIN_TABLE_ROWS = 12
"""A shorter table is read as part of its passage, and a longer one as records."""

_PARAGRAPH_END = re.compile(r"\n[ \t\r]*\n\s*\Z")
_CODE_PARAGRAPH = re.compile(r"(?:[^\n]*\S[^\n]*+\n){1,12}+\n*|[^\n]+|\n+")


class InlinePart:
    """Pieces that need not be whole lines."""

    def __init__(self, structure: Structure, texts: Sequence[str]) -> None:
        self._texts = structure.pieces
        self.pieces = structure.add_pieces(texts)
        self.summaries: list[Part] = []
        """What is rendered after the pieces. A summary may render as the empty string."""

    def render_excerpt(self, selection: PieceSelection) -> str:
        output = []
        for is_selected, run in iter_runs(self.pieces, selection):
            if is_selected:
                output += self._texts[run.start : run.stop]
            elif run.stop == self.pieces.stop:
                output.append(_GAP)
            else:  # The whitespace after the gap keeps a heading or a table row at the start of its line.
                last_omitted = self._texts[run[-1]]
                output += _GAP, last_omitted[len(last_omitted.rstrip()) :]
        summaries = [summary.render_excerpt(selection) for summary in self.summaries]
        return "\n".join(["".join(output), *filter(None, summaries)])

    def condense_text(self) -> str:
        return "".join(self._texts[self.pieces.start : self.pieces.stop])


def split_prose(structure: Structure, text: str) -> InlinePart:
    sentences: list[str] = []
    fences: dict[int, tuple[int, int]] = {}
    for sentence in split_sentences(text):
        start = len(sentences)
        if len(sentence) > _MAX_CODE_BLOCK_CHARACTERS and sentence.lstrip().startswith(("```", "~~~")):
            sentences += _split_code_block(sentence)
            fences |= dict.fromkeys(range(start, len(sentences)), (start, len(sentences) - 1))
        elif len(sentence) > MAX_SENTENCE_CHARACTERS:
            sentences += split_at_delimiters(sentence)
        else:
            sentences.append(sentence)
    part = InlinePart(structure, sentences)
    for index, required_indexes in [*find_dependencies(sentences).items(), *fences.items()]:
        structure.add_dependencies(part.pieces[index], [part.pieces[required] for required in required_indexes])
    row_indexes: set[int] = set()
    for rows in _find_long_tables(sentences):
        part.summaries.append(_summarize_table(structure, sentences, part.pieces, rows))
        row_indexes.update(rows)
    _add_passages(structure, sentences, part.pieces, row_indexes)
    if len(sentences) > 1 and sentences[-2].endswith("\n") and _is_notice(sentences[-1]):
        structure.status.append(part.pieces[-1])
    return part


def _find_long_tables(sentences: Sequence[str]) -> Iterator[range]:
    """Yield the rows of each long Markdown table, including its header and its delimiter row."""
    start = 0
    for is_row, group in groupby(sentences, lambda sentence: sentence.startswith("|")):
        rows = range(start, start + len(list(group)))
        if is_row and len(rows) >= _MIN_TABLE_ROWS and not sentences[start + 1].strip("|:- \r\n"):
            yield rows
        start = rows.stop


def _summarize_table(structure: Structure, sentences: Sequence[str], pieces: range, rows: range) -> RecordSummary:
    def split_cells(index: int) -> list[str]:
        return [cell.strip() for cell in sentences[index].strip().strip("|").split("|")]

    header, _, *body = rows
    names = split_cells(header)
    fields = [dict(zip(names, split_cells(index), strict=False)) for index in body]
    return RecordSummary(structure, [pieces[index : index + 1] for index in body], fields, name="a table")


def _is_notice(sentence: str) -> bool:
    return is_status_line(sentence) and not sentence.rstrip().endswith(".")


def _split_code_block(block: str) -> list[str]:
    """Return the opening fence, the paragraphs of the code, and the last line, which is the closing fence."""
    code_start = block.find("\n") + 1
    code_stop = max(block.rstrip().rfind("\n") + 1, code_start)
    texts: list[str] = []
    for text in [block[:code_start], *_CODE_PARAGRAPH.findall(block, code_start, code_stop), block[code_stop:]]:
        texts += split_at_delimiters(text) if len(text) > _MAX_CODE_BLOCK_CHARACTERS else [text]
    return list(filter(None, texts))


def split_numbered_prose(structure: Structure, lines: Lines) -> LinePart:
    """Split prose whose lines must stay whole. A line depends on all the lines of each sentence that it touches."""
    part = LinePart(structure, lines)
    sentences = split_sentences("".join(lines.contents))
    line_ranges = list(_find_line_ranges(sentences, lines.contents))
    dependencies = find_dependencies(sentences)
    unit_start = 0
    heading = None
    for index, (sentence, line_range) in enumerate(zip(sentences, line_ranges, strict=True)):
        pieces = part.pieces[line_range.start : line_range.stop]
        required_pieces = [part.pieces[line_ranges[required].start] for required in dependencies.get(index, ())]
        structure.add_dependencies(pieces.start, required_pieces)
        if len(sentence) <= _MAX_CODE_BLOCK_CHARACTERS or not sentence.lstrip().startswith(("```", "~~~")):
            for first, second in pairwise(pieces):
                structure.add_dependencies(first, [second])
                structure.add_dependencies(second, [first])
        if level := get_heading_level(sentence):
            heading = line_range.start
            structure.outline.append((level, pieces))
        if line_range.stop > unit_start:
            part.add_units(unit_start, line_range.stop, heading)
            unit_start = line_range.stop
    return part


def _find_line_ranges(sentences: Sequence[str], lines: Sequence[str]) -> Iterator[range]:
    """Yield for each sentence the indexes of the lines that hold it, without its trailing whitespace."""
    line_ends = list(accumulate(map(len, lines)))
    index = 0
    offset = 0
    for sentence in sentences:
        while line_ends[index] <= offset:
            index += 1
        start = index
        while line_ends[index] < offset + len(sentence.rstrip()):
            index += 1
        yield range(start, index + 1)
        offset += len(sentence)


def _add_passages(structure: Structure, sentences: Sequence[str], pieces: range, row_indexes: set[int]) -> None:
    """Group `sentences` into passages under their headings, and add their units and their outline."""
    title = ""
    start = 0
    length = 0
    openings = []
    for index, sentence in enumerate(sentences):
        structure.units.append(Unit(pieces[index : index + 1], index))
        if level := get_heading_level(sentence):
            structure.outline.append((min(level, _PARAGRAPH_LEVEL), [pieces[index]]))
            title = sentence.strip("# \t\r\n")
            start = index + 1
            continue
        if index in row_indexes:
            start = index + 1
            continue
        length += len(sentence)
        following = index + 1
        is_section_end = (
            following == len(sentences) or following in row_indexes or get_heading_level(sentences[following])
        )
        is_paragraph_end = length >= _MIN_PASSAGE_CHARACTERS and "\n" in sentence and _PARAGRAPH_END.search(sentence)
        if is_section_end or is_paragraph_end or index + 1 - start >= _MAX_PASSAGE_SENTENCES:
            structure.passages.append(ProsePassage(title, tuple(sentences[start : index + 1]), pieces[start]))
            openings.append(pieces[start])
            start = index + 1
            length = 0
    # In bit-reversed order, any number of openings is spread evenly over the text.
    spread = sorted(range(len(openings)), key=lambda position: f"{position:0{_SPREAD_BITS}b}"[::-1])
    structure.outline += [(_PARAGRAPH_LEVEL if position else 0, [openings[position]]) for position in spread]
