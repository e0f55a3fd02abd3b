"""Search matches and compiler messages, in the form `path:line:text`."""

import re
from collections import Counter
from itertools import groupby

from windowfit.fitting.text.shortening.columns import MIN_RECORDS, RecordSummary
from windowfit.fitting.text.shortening.lines import LinePart, Lines
from windowfit.fitting.text.shortening.structure import Definition, Highlight, Structure

_MAX_PREFIX_CHARACTERS = 400
_OTHER_LINE_SALIENCE = 0.3

_MATCH = re.compile(r"((?:[A-Za-z]:)?[^\s:]+):(?:\d+:)*")
_CONTEXT_LINE = re.compile(r"[^\s:]+-\d+-|--$|\s")
_DEFINITION = re.compile(r"\b(?:def|class|function|func|fn|struct|interface|type|const) ([\w$]+)")
_SEVERITY = re.compile(r" ?(error|warning|note|[A-Z]{1,4}\d{3,4})\b")


class _MatchPart(LinePart):
    def condense_text(self) -> str:
        """Return the matches grouped under their paths."""
        output = ["[… repeated paths omitted]\n"]
        for path, lines in groupby(self._lines.printed, _find_path):
            if path:
                output.append(f"{path}:\n")
            output += [f" {line[len(path) + 1 :]}" if path else line for line in lines]
        return "".join(output)


def _find_path(line: str) -> str:
    match = _MATCH.match(line, 0, _MAX_PREFIX_CHARACTERS)
    return match.group(1) if match and not _CONTEXT_LINE.match(line, 0, match.end()) else ""


def split_matches(structure: Structure, lines: Lines) -> LinePart:
    part = _MatchPart(structure, lines)
    records = []
    fields = []
    path_counts: Counter[str] = Counter()
    for index, line in enumerate(lines.contents):
        pieces = part.pieces[index : index + 1]
        path = _find_path(line)
        if not path:
            part.add_units(index, index + 1)
            if not _CONTEXT_LINE.match(line, 0, _MAX_PREFIX_CHARACTERS):
                structure.highlights.append(Highlight(_OTHER_LINE_SALIENCE, pieces))
            continue
        # Filling by the position within a file gives each file its first match before any gets its second.
        part.add_units(index, index + 1, fill_order=path_counts[path])
        if not path_counts[path]:
            structure.outline.append((1, pieces))
        path_counts[path] += 1
        records.append(pieces)
        severity = _SEVERITY.match(_MATCH.sub("", line[:_MAX_PREFIX_CHARACTERS], count=1))
        fields.append({"file": path, "kind": severity.group(1)} if severity else {"file": path})
        if definition := _DEFINITION.search(line, len(path), _MAX_PREFIX_CHARACTERS):
            structure.definitions.append(Definition(definition.group(1), pieces))
    if len(records) >= MIN_RECORDS:
        part.summaries.append(RecordSummary(structure, records, fields))
    return part
