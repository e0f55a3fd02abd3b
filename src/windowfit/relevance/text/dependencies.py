"""Finds the sentences without which a sentence would mislead: its heading, its exceptions, and its procedure."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

_MAX_QUALIFIERS = 3
"""A longer run of qualifying sentences is an argument of its own."""
_MAX_PROCEDURE_CHARACTERS = 1500
"""A longer numbered list is a sequence of clauses or sections, which can be quoted alone."""
_MAX_FOOTNOTE_MARKERS = 50
_OPENING_CHARACTERS = 120

_HEADING = re.compile(r"\s*(#{1,6}) +\S[^\n]*\s*\Z")
# A short paragraph of one line without final punctuation, which may be underlined.
_PLAIN_HEADING = re.compile(r"\s*+\w[^\n|]{0,70}[\w)][ \r]*+\n(?:[=~-]{3,}\r?\n|[ \r]*+\n)\s*\Z")
_PLAIN_HEADING_LEVEL = 7
_QUESTION_LINE = re.compile(r"[?？][*_ \r]*\n\s*\Z")
_TABLE_DELIMITER_ROW = re.compile(r"[\s|:]*+-[\s|:-]*+")
_STEP = re.compile(r"\s*(?:\*\*)?(?:(?i:step) )?(\d{1,2})(?:[.):]\s|、)")
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\(?\w{1,3}[.)])\s")
# A qualifier opens with a contrastive connective, with a pronoun and a negation, or with the label of an admonition.
_QUALIFIER = re.compile(
    r"""(?x) [\s>*_(\[!]*+
    (?: (?:However|But|Except|Unless|Otherwise|Nevertheless|Notwithstanding|Provided|Only\ if|Do\ not|Never)\b
      | (?:This|That|These|Those|It|They|Such)\b [^.,;]{0,40}?
        \b(?:(?:do|does|will|shall|may|must|can)\ ?(?:not|never)|excludes?|only\ appl\w+|appl\w+\ only)\b
      | [^.,;]{0,60}? \b(?:the|an|one|only)\ exceptions?\b(?!\ of)
      | (?i:warning|caution|danger|important|note|exception|注意|警告|चेतावनी) [*_]*+[:!\]：] | ⚠
      | 但是|但|不过|然而|除非|ただし|但し|しかし|लेकिन|हालांकि|हालाँकि|परंतु|किंतु
      | (?:Jedoch|Allerdings|Toutefois|Cependant|Sauf|Sin\ embargo|No\ obstante|Salvo)\b
    )"""
)
_FOOTNOTE = re.compile(r"\s*(\*{1,3}(?=[^\s*][^*]*$)|[†‡¹²³⁴⁵⁶⁷⁸⁹]+|\[\^\w+\](?=:))")
_FOOTNOTE_REFERENCE = re.compile(r"(?<=[^\s*])\*{1,3}(?![\w*])|(?<=\S)[†‡¹²³⁴⁵⁶⁷⁸⁹]+|\[\^\w+\](?!:)")

type _Dependency = tuple[int, int]
"""The index of a sentence, and the index of a sentence that it needs."""


def get_heading_level(sentence: str) -> int:
    """Return the level of `sentence` if it is a heading, or else 0."""
    if heading := _HEADING.match(sentence):
        return len(heading.group(1))
    return _PLAIN_HEADING_LEVEL if sentence.count("\n") > 1 and _PLAIN_HEADING.match(sentence) else 0


def find_dependencies(sentences: Sequence[str]) -> dict[int, list[int]]:
    """Map the index of a sentence to the indexes of the sentences that must be quoted with it."""
    finders = [_find_qualifiers]
    if any("\n" in sentence for sentence in sentences):
        finders += _find_headings, _find_table_headers, _find_list_introductions, _find_procedures
        finders += _find_footnotes, _find_answers
    dependencies: defaultdict[int, list[int]] = defaultdict(list)
    for find_pairs in finders:
        for index, required_index in find_pairs(sentences):
            dependencies[index].append(required_index)
    return dict(dependencies)


def resolve_dependencies(
    indexes: Iterable[int], dependencies: Mapping[int, Sequence[int]], selected: Container[int]
) -> set[int]:
    """Return `indexes` and all that they depend on, except those in `selected`, whose dependencies are already met."""
    resolved = set()
    pending = list(indexes)
    while pending:
        index = pending.pop()
        if index not in resolved and index not in selected:
            resolved.add(index)
            pending += dependencies.get(index, ())
    return resolved


def _find_qualifiers(sentences: Sequence[str]) -> Iterator[_Dependency]:
    run_length = 0
    for index in range(1, len(sentences)):
        run_length = run_length + 1 if _QUALIFIER.match(sentences[index], 0, _OPENING_CHARACTERS) else 0
        if 0 < run_length <= _MAX_QUALIFIERS and not get_heading_level(sentences[index - 1]):
            yield index - 1, index
            yield index, index - 1


def _find_answers(sentences: Sequence[str]) -> Iterator[_Dependency]:
    """A question that ends a line, as in a FAQ, and the first sentence of its answer need each other."""
    is_question = [bool(_QUESTION_LINE.search(sentence[-_OPENING_CHARACTERS:])) for sentence in sentences]
    for index in range(1, len(sentences)):
        if is_question[index - 1] and not is_question[index]:
            yield index - 1, index
            yield index, index - 1


def _find_headings(sentences: Sequence[str]) -> Iterator[_Dependency]:
    open_headings: dict[int, int] = {}
    """Maps a level to the index of its current heading."""
    for index, sentence in enumerate(sentences):
        level = get_heading_level(sentence)
        if level:
            open_headings = {outer: heading for outer, heading in open_headings.items() if outer < level}
        if open_headings:
            yield index, max(open_headings.values())
        if level:
            open_headings[level] = index


def _find_table_headers(sentences: Sequence[str]) -> Iterator[_Dependency]:
    delimiter_index = None
    for index, sentence in enumerate(sentences):
        if "|" not in sentence:
            delimiter_index = None
        elif index and _TABLE_DELIMITER_ROW.fullmatch(sentence):
            delimiter_index = index
            yield index, index - 1
            yield index - 1, index
        elif delimiter_index is not None:
            yield index, delimiter_index


def _find_list_introductions(sentences: Sequence[str]) -> Iterator[_Dependency]:
    """An item needs the line that introduces its list, which may be "The policy does not cover:"."""
    introduction = None
    for index in range(1, len(sentences)):
        previous = sentences[index - 1]
        starts_line = "\n" in previous[len(previous.rstrip()) :]
        if starts_line and not _LIST_ITEM.match(sentences[index]):
            introduction = None
        elif starts_line and introduction is None and previous.rstrip().endswith((":", "：")):
            introduction = index - 1
        if introduction is not None:
            yield index, introduction


def _find_procedures(sentences: Sequence[str]) -> Iterator[_Dependency]:
    for steps in _find_numbered_lists(sentences):
        if sum(len(sentences[index]) for index in steps) <= _MAX_PROCEDURE_CHARACTERS:
            has_introduction = steps.start and sentences[steps.start - 1].rstrip().endswith((":", "："))
            for index in range(steps.start if has_introduction else steps.start + 1, steps.stop):
                yield index - 1, index
                yield index, index - 1


def _find_numbered_lists(sentences: Sequence[str]) -> Iterator[range]:
    """Yield the sentences of each list that counts up from 1 and has no other paragraph between its items."""
    start = 0
    step_count = 0
    for index, sentence in enumerate([*sentences, ""]):
        previous = sentences[index - 1] if index else "\n"
        line_breaks = previous[len(previous.rstrip()) :].count("\n")
        step = _STEP.match(sentence) if line_breaks else None
        number = int(step.group(1)) if step else 0
        if step_count and number == step_count + 1:
            step_count = number
        elif step or not sentence or (line_breaks and not previous.endswith((" ", "\t"))):
            if step_count > 1:
                yield range(start, index)
            start = index
            step_count = 1 if number == 1 else 0


def _find_footnotes(sentences: Sequence[str]) -> Iterator[_Dependency]:
    """A sentence needs the next footnote with its marker."""
    footnotes: dict[str, int] = {}
    for index in reversed(range(len(sentences))):
        sentence = sentences[index]
        if footnotes:
            markers = _FOOTNOTE_REFERENCE.findall(sentence)[:_MAX_FOOTNOTE_MARKERS]
            yield from ((index, footnotes[marker]) for marker in markers if marker in footnotes)
        if index and "\n" in sentences[index - 1] and (footnote := _FOOTNOTE.match(sentence)):
            footnotes[footnote.group(1)] = index
