"""Finds the shell commands that print a file, for agents that have no tool for reading.

No list of programs is used. A program prints files if its output for a file held several lines that an edit of that
file quotes.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from windowfit.fitting.conversation.arguments import TextEdit
from windowfit.fitting.conversation.numbered_lines import remove_line_numbers

_FILE_NAME = re.compile(r"[\w~./+-]*[\w+-]\.[A-Za-z]\w{0,7}")
_SEPARATOR = re.compile(r"&&|;")
_MAX_COMPARED_EDITS = 8
_MAX_COMPARED_RESULTS = 24
_MAX_COMPARED_PATHS = 32
_MIN_QUOTED_CHARACTERS = 30


class ShellCall(NamedTuple):
    command: str
    result: str


class _FileCommand(NamedTuple):
    program: str
    path: str


def find_shell_reads(calls: Mapping[int, ShellCall], edits: Iterable[TextEdit]) -> dict[int, str]:
    """Return the path that each of `calls` prints, as the edits spell it, for those that print one."""
    edits_by_path = defaultdict[str, list[TextEdit]](list)
    for edit in edits:
        edits_by_path[edit.path].append(edit)
    paths_by_name = defaultdict[str, list[str]](list)
    for path in edits_by_path:
        paths_by_name[path.rpartition("/")[2]].append(path)

    commands = {key: parsed for key, call in calls.items() if (parsed := _parse_command(call.command, paths_by_name))}
    printing_programs = set()
    attempt_counts = defaultdict[str, int](int)
    for key, (program, path) in commands.items():
        if path in edits_by_path and program not in printing_programs:
            attempt_counts[program] += 1
            if attempt_counts[program] <= _MAX_COMPARED_RESULTS and _is_quoted(calls[key].result, edits_by_path[path]):
                printing_programs.add(program)
    return {key: path for key, (program, path) in commands.items() if program in printing_programs}


def _parse_command(command: str, paths_by_name: Mapping[str, list[str]]) -> _FileCommand | None:
    """Return the program and the file of a command that names one file, after any change of directory."""
    *preceding, last = (part.split() for part in _SEPARATOR.split(command))
    if any(words[:1] != ["cd"] for words in preceding):
        return None
    paths = {path for word in last[1:] if _FILE_NAME.fullmatch(path := word.strip("'\"").removeprefix("./"))}
    if len(paths) != 1:
        return None
    (path,) = paths
    candidates = paths_by_name.get(path.rpartition("/")[2], [])[-_MAX_COMPARED_PATHS:]
    edited_paths = (other for other in candidates if f"/{other}".endswith(f"/{path}") or path.endswith(f"/{other}"))
    return _FileCommand(last[0], next(edited_paths, path))


def _is_quoted(result: str, edits: list[TextEdit]) -> bool:
    """A traceback shows single lines of a file, and a diff prefixes them, so neither passes."""
    text, _ = remove_line_numbers(result) or (result, 0)
    quotes = [
        (quote or "").strip("\n") for edit in edits[:_MAX_COMPARED_EDITS] for quote in (edit.old_text, edit.new_text)
    ]
    return any("\n" in quote and len(quote) >= _MIN_QUOTED_CHARACTERS and quote in text for quote in quotes)
