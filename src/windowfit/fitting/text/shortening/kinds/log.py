"""Logs, test output, listings, and any other lines. A unit is an event: a line with its traceback or its details.

Lines that differ only in their numbers, ids and paths have the same template. A frequent template is routine, and is
represented by its first line and a count. Failures, rare lines and outliers are highlights.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from zlib import crc32

from windowfit.fitting.text.shortening.columns import ANOMALY_SALIENCE, analyze_column
from windowfit.fitting.text.shortening.lines import LONG_LINE_CHARACTERS, LinePart, Lines
from windowfit.fitting.text.shortening.structure import Highlight, PieceSelection, Structure

_MIN_ROUTINE_COUNT = 5
_MIN_ANALYZED_COUNT = 20
_MIN_ROUTINE_SHARE = 0.05
"""Lines with the same first word are routine if they are this share of a log, whatever their other words are."""
_MIN_COLLAPSED_COUNT = 3
_MAX_TEMPLATE_CHARACTERS = 240
_MAX_EVENT_LINES = 80
_MIN_ENTRY_LINES = 3
_MAX_ENTRY_LINES = 20
_MAX_PREAMBLE_LINES = 5
_MAX_CORE_MESSAGES = 5
_MAX_CORE_LINES = 12
_TAIL_EVENTS = 3
_MAX_OUTCOME_DISTANCE = 30
_MAX_OUTCOME_LINES = 2
_TYPICAL_QUANTILE = 0.9

_FAILURE_SALIENCE = 1.0
_BARE_FAILURE_SALIENCE = 0.7
"""A line that only names a failure says less than one with a message and a location."""
_FAILURE_DETAILS_SALIENCE = 0.6
_ROUTINE_FAILURE_SALIENCE = 0.3
_RARE_SALIENCE = 0.5
_WARNING_SALIENCE = 0.3

_VARIABLE = re.compile(r"""(?<![^\s,;|="'(\[])([^\s,;|="'(\[\d/_]*+[\d/_][^\s,;|="')\]]*+)""")
_PATH_LINE = re.compile(r"\s*(?:- )?(\S*)(?:/|::)[^\s/:]+/?\s*$")
_WORD = re.compile(r"[^\W\d_]{2,}")
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_LONG_RULE = re.compile(r"([-=_*#.─━ ])\1{79,}")
_SHORT_RULE = r"\1" * 20
_FAILURE = re.compile(
    r"(?i:\b(?:errors?|err!|exception|fail(?:ed|ure|ures|s)?|fatal|panic(?:ked)?|traceback|critical|denied|not ok)\b)"
    r"|[a-z](?:Error|Exception)\b|^E |[✗✕❌]|错误|失败|异常|エラー|失敗|त्रुटि"
)
_ZERO_FAILURES = re.compile(r"(?<![\w:.,])(?:0|[Nn]o) (?:errors?|fail\w*)|(?i:errors?|fail\w*)[:=] ?0\b")
_WARNING = re.compile(r"(?i)warn(?:ing)?\b")
_OUTCOME = re.compile(r"(?i)\d (?:passed|passing|failed|failing|errors?|tests?)\b|(?:build|job) (?:succe|fail)")
_UNFINISHED_SENTENCE = re.compile(r"\s*+(?=.{50,120}$)(?:[\w,;()'\"-]+\.? +){7,}+[A-Za-z]+,?\r?$")
_CONTINUED_SENTENCE = re.compile(r"\s*+[a-z]+[,.]?\s")
_BANNER = re.compile(r"([=_─━⎯-])\1{2,} .+ \1{3,}\s*$|_ \S+ _\s*$")
_TRACE_LINE = re.compile(r"Traceback \(|Caused by|During handling|The above exc|goroutine \d|E  |> |\s+(?:at |File \")")
_EXCEPTION_LINE = re.compile(r"[\w.$]+(?:Error|Exception|Exit|Interrupt)\b|\S+:\d+: (?:in \w|\w*$)|[\w./*()]+\(.*\)$")


class _LogPart(LinePart):
    def __init__(self, structure: Structure, lines: Lines) -> None:
        super().__init__(structure, lines)
        self.routines: list[list[int]] = []
        """The pieces of each routine template that is worth a count."""
        self.outliers: set[int] = set()
        """The pieces with an unusual value. A count after one would suggest that the value is frequent."""
        self.failures: list[int] = []

    def render_excerpt(self, selection: PieceSelection) -> str:
        notes = {}
        for pieces in self.routines:
            kept = [piece for piece in pieces if piece in selection]
            typical = [piece for piece in kept if piece not in self.outliers]
            if typical and len(pieces) - len(kept) >= _MIN_ROUTINE_COUNT:
                notes[typical[0]] = f"[{len(pieces) - len(kept)} lines of this form omitted throughout]\n"
        text = self.render_lines(selection, notes)
        omitted_count = sum([piece not in selection for piece in self.failures])
        if omitted_count:
            text += f"\n[{omitted_count} of {len(self.failures)} lines that mention an error omitted]"
        return text

    def condense_text(self) -> str:
        """Return the lines, with a count in place of consecutive repeats."""
        output = []
        for line, repeats in groupby(self._lines.printed):
            count = len(list(repeats))
            if count >= _MIN_COLLAPSED_COUNT:
                output.append(f"{line}[… {count - 1} repeats of this line omitted]\n")
            else:
                output += [line] * count
        return "".join(output)


class _LineStatistics:
    """The template of each line, and how usual it is."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.templates: list[str] = []
        self.variables: list[list[str]] = []
        self.indexes_by_template: defaultdict[str, list[int]] = defaultdict(list)
        for index, line in enumerate(lines):
            segments = _VARIABLE.split(line[:_MAX_TEMPLATE_CHARACTERS].rstrip())
            template = " ".join("0".join(segments[::2]).split())
            if template in ("0", "- 0") and (
                path := _PATH_LINE.match(line)
            ):  # The template of a path is its directory.
                template = f"0 {crc32(path.group(1).encode(errors='replace'))}"
            self.templates.append(template)
            self.variables.append(segments[1::2])
            self.indexes_by_template[template].append(index)
        self._first_word_counts = Counter(template.partition(" ")[0] for template in self.templates)
        self._min_first_word_count = max(_MIN_ANALYZED_COUNT, _MIN_ROUTINE_SHARE * len(lines))
        self.failures = {
            index
            for template in filter(_FAILURE.search, self.indexes_by_template)
            for index in self.indexes_by_template[template]
            if _FAILURE.search(_ZERO_FAILURES.sub("", lines[index][:_MAX_TEMPLATE_CHARACTERS]))
        }
        """The indexes of the lines that report a failure."""
        self.rare_templates = self._find_rare_templates()

    def count_similar(self, index: int) -> int:
        return len(self.indexes_by_template[self.templates[index]])

    def is_routine(self, index: int) -> bool:
        first_word = self.templates[index].partition(" ")[0]
        if first_word not in ("", "0") and self._first_word_counts[first_word] >= self._min_first_word_count:
            return True
        return self.count_similar(index) >= _MIN_ANALYZED_COUNT and bool(_WORD.search(self.templates[index]))

    def find_entry_starts(self) -> set[int]:
        """Return the first line of each entry, if the text repeats entries of several lines, as `git log` does."""
        for template in filter(None, self.templates[:_MAX_PREAMBLE_LINES]):
            indexes = self.indexes_by_template[template]
            if _MIN_ROUTINE_COUNT <= len(indexes) <= len(self.templates) // _MIN_ENTRY_LINES:
                separated_count = sum(not self.templates[index - 1] for index in indexes)
                if separated_count >= _TYPICAL_QUANTILE * (len(indexes) - 1):
                    return set(indexes)
        return set()

    def _find_rare_templates(self) -> set[str]:
        """Return the templates that have more rare words than nearly all lines do."""
        words = {template: set(_WORD.findall(template)) for template in self.indexes_by_template}
        word_counts: Counter[str] = Counter()
        for template, indexes in self.indexes_by_template.items():
            word_counts.update(dict.fromkeys(words[template], len(indexes)))
        rare_counts = {
            template: sum([word_counts[word] < _MIN_ROUTINE_COUNT for word in template_words])
            for template, template_words in words.items()
        }
        ascending = sorted(map(rare_counts.__getitem__, self.templates))
        typical_count = ascending[int(_TYPICAL_QUANTILE * (len(ascending) - 1))]
        return {template for template, count in rare_counts.items() if count > 2 * typical_count}


def split_log(structure: Structure, lines: Lines) -> LinePart:
    if lines.numbers is None:
        cleaned = list(map(_clean_line, lines.printed))
        lines = Lines(cleaned, cleaned)
    part = _LogPart(structure, lines)
    statistics = _LineStatistics(lines.contents)
    events = list(_find_events(lines.contents, statistics))
    banner = None
    for position, event in enumerate(events):
        distance = min(2 * position, len(events) - 1 - position)  # The end of a log says more than its start.
        part.add_units(event.start, event.stop, banner, fill_order=distance)
        for index in event[1:]:
            part.set_parent(index, event.start)
        if _BANNER.match(lines.contents[event.start]):
            banner = event.start if event.start else None
        elif banner is not None and position < len(events) - _TAIL_EVENTS:
            part.set_parent(event.start, banner)

    part.join_wrapped_lines(_UNFINISHED_SENTENCE, _CONTINUED_SENTENCE)
    structure.highlights += _find_event_highlights(events, lines.contents, statistics, part.pieces)
    part.failures = [part.pieces[index] for index in statistics.failures]
    _add_routines(structure, part, statistics, single_lines={event.start for event in events if len(event) == 1})
    _add_outcome(structure, part, lines.contents, statistics)
    structure.outline += [(0, [part.pieces[event.start]]) for event in reversed(events[-_TAIL_EVENTS:])]
    return part


def _add_outcome(structure: Structure, part: LinePart, lines: Sequence[str], statistics: _LineStatistics) -> None:
    """Add the last lines that state a result, such as "3 failed, 12 passed", to the status."""
    outcomes = [
        part.pieces[index]
        for index in range(len(lines))[-_MAX_OUTCOME_DISTANCE:]
        if len(lines[index]) <= _MAX_TEMPLATE_CHARACTERS
        and statistics.count_similar(index) < _MIN_ROUTINE_COUNT
        and _OUTCOME.search(lines[index])
    ]
    structure.status += reversed(outcomes[-_MAX_OUTCOME_LINES:])


def _clean_line(line: str) -> str:
    """Return what a terminal would show of `line`, with any very long rule shortened."""
    if "\x1b" in line:
        line = _ESCAPE_SEQUENCE.sub("", line)
    if "\r" in line:
        line = line[line.rstrip().rfind("\r") + 1 :]
    return _LONG_RULE.sub(_SHORT_RULE, line) if len(line) > _MAX_TEMPLATE_CHARACTERS else line


def _find_events(lines: Sequence[str], statistics: _LineStatistics) -> Iterator[range]:
    entry_starts = statistics.find_entry_starts()
    start = 0
    for index in range(1, len(lines)):
        is_in_entry = start in entry_starts and index not in entry_starts and index - start < _MAX_ENTRY_LINES
        if is_in_entry:
            continue
        if index - start >= _MAX_EVENT_LINES or not _continues_event(lines, start, index, statistics):
            yield range(start, index)
            start = index
    yield range(start, len(lines))


def _continues_event(lines: Sequence[str], start: int, index: int, statistics: _LineStatistics) -> bool:
    line = lines[index][:LONG_LINE_CHARACTERS]
    if line.isspace() or _TRACE_LINE.match(line):
        return True
    if line[:1] in " \t":
        is_nested = _measure_indentation(line) > _measure_indentation(lines[start])
        follows_frame = _TRACE_LINE.match(lines[index - 1]) and not lines[index - 1].lstrip().startswith("at ")
        return is_nested and bool(follows_frame or not statistics.is_routine(index))
    follows_details = index - start > 1 and (lines[index - 1][:1].isspace() or lines[index - 1].startswith("E  "))
    if follows_details or start in statistics.failures:
        return bool(_EXCEPTION_LINE.match(line)) and statistics.templates[index] != statistics.templates[start]
    return False


def _measure_indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def _find_event_highlights(
    events: Sequence[range], lines: Sequence[str], statistics: _LineStatistics, pieces: range
) -> Iterator[Highlight]:
    """Yield the failures, warnings and rare events. Each repeat of one counts for less."""
    occurrences: Counter[tuple[str, ...]] = Counter()
    for event in events:
        templates = statistics.templates[event.start : event.stop]
        event_pieces = pieces[event.start : event.stop]
        failing = [index for index in event if index in statistics.failures]
        # An indented line is usually quoted code, which only mentions an error.
        failing = [index for index in failing if not lines[index][:1].isspace()] or failing
        if failing:
            signature = tuple(statistics.templates[index] for index in failing)
            occurrences[signature] += 1
            discount = occurrences[signature]
            if min(map(statistics.count_similar, failing)) >= _MIN_ANALYZED_COUNT:
                if discount == 1:
                    yield Highlight(_ROUTINE_FAILURE_SALIENCE, event_pieces)
                continue
            core = [pieces[index] for index in _get_core(event, failing, lines)]
            salience = _FAILURE_SALIENCE if len(event) > 2 else _BARE_FAILURE_SALIENCE
            yield Highlight(salience / discount**0.5, core, is_divisible=True)
            yield Highlight(_FAILURE_DETAILS_SALIENCE / discount, event_pieces)
        elif not statistics.rare_templates.isdisjoint(templates):
            yield Highlight(_RARE_SALIENCE, event_pieces)
        elif statistics.count_similar(event.start) < _MIN_ROUTINE_COUNT and _WARNING.search(templates[0]):
            yield Highlight(_WARNING_SALIENCE, event_pieces)


def _get_core(event: range, failing: Sequence[int], lines: Sequence[str]) -> list[int]:
    """Return the lines of a failure that say what failed and where: the messages, then the lines nearest to them."""
    messages = [*failing[:_MAX_CORE_MESSAGES], failing[-1]]
    messages.insert(0, max(messages, key=lambda index: len(lines[index])))
    by_distance = sorted(event, key=lambda index: min(abs(index - message) for message in messages))
    return list(dict.fromkeys([*messages, *by_distance]))[:_MAX_CORE_LINES]


def _add_routines(structure: Structure, part: _LogPart, statistics: _LineStatistics, single_lines: set[int]) -> None:
    """Add the first line of each routine template to the outline, and its outliers to the highlights."""
    pieces = part.pieces
    by_frequency = sorted(statistics.indexes_by_template.items(), key=lambda item: -len(item[1]))
    for template, indexes in by_frequency:
        if len(indexes) < _MIN_ROUTINE_COUNT or not template:
            continue
        is_whole_event = not single_lines.isdisjoint(indexes)
        if is_whole_event:
            structure.outline.append((1, [pieces[indexes[0]]]))
        if len(indexes) < _MIN_ANALYZED_COUNT:
            continue
        if is_whole_event and _WORD.search(template):
            part.routines.append([pieces[index] for index in indexes if index in single_lines])
        for column in zip(*[statistics.variables[index] for index in indexes], strict=False):
            for salience, position in analyze_column(column).saliences:
                if salience >= ANOMALY_SALIENCE:
                    structure.highlights.append(Highlight(salience, [pieces[indexes[position]]]))
                    part.outliers.add(pieces[indexes[position]])
