"""The tool calls of a transcript, each paired with its result."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from windowfit.cache import MemoizingCache
from windowfit.fitting.conversation.arguments import CallShape, call_shapes, clip_line
from windowfit.fitting.conversation.shell_reads import ShellCall, find_shell_reads
from windowfit.fitting.conversation.transcript import Transcript
from windowfit.fitting.text.markup import GAP_MARKER

MAX_ACKNOWLEDGEMENT_CHARACTERS = 240
"""A result up to this length reports an outcome. A longer one returns data."""

_MAX_OUTCOME_CHARACTERS = 120
_EDGE_CHARACTERS = 700
_ACTION_BYTES = 1500
"""An action and the shape of its call."""
_BOILERPLATE_SAMPLE_SIZE = 24
_MIN_BOILERPLATE_COUNT = 3
_FAILURE = re.compile(r"error|exception|fail|fatal|denied|reject|not found|no such|invalid|错误|失败|エラー|失敗")
"""Searched for in lower-case text, which is several times faster than `re.IGNORECASE`."""
_TEST_COUNT = re.compile(r"\d pass")
_WORD_CHARACTER = re.compile(r"\w")
_MARKDOWN_START = re.compile(r"\s*(?:<[\w-]+[^<>\n]*>\s*)?(?:[^\n]{0,200}\n+){0,2}(?:#{1,3} \S|---\n\w+:)")


@dataclass
class Action:
    """One tool call and what it returned."""

    row: int
    name: str
    shape: CallShape
    result: str | None = None
    result_row: int | None = None
    is_unconfirmed: bool = False
    """Whether this edit's result lacks the file name with which its tool confirms other edits."""

    @property
    def first_line(self) -> str:
        return (self.result or "")[:_EDGE_CHARACTERS].lstrip().partition("\n")[0]

    @property
    def has_failed(self) -> bool:
        return self.is_unconfirmed or self._opens_with_error

    @cached_property
    def _opens_with_error(self) -> bool:
        """Whether the result opens with an error. A path may contain such a word, so paths are ignored."""
        first_line = self.first_line
        for path in self.shape.paths:
            first_line = first_line.replace(path, "")
        return bool(_FAILURE.search(first_line[:_MAX_OUTCOME_CHARACTERS].lower()))

    @property
    def is_acknowledged(self) -> bool:
        return self.result is not None and len(self.result) <= MAX_ACKNOWLEDGEMENT_CHARACTERS

    @property
    def loads_instructions(self) -> bool:
        """Whether the call loads a skill: a Markdown document that is asked for by name, or a `SKILL.md` file."""
        if self.shape.is_read:
            return self.shape.paths[0].endswith("SKILL.md") and not self.is_acknowledged
        return self.shape.is_lookup and bool(_MARKDOWN_START.match(self.result or ""))


def find_actions(transcript: Transcript) -> Sequence[Action]:
    """Return the calls of `transcript` in order. Where a call has several results, the last one counts."""
    return _actions[transcript]


def _pair_calls(transcript: Transcript) -> Sequence[Action]:
    actions: dict[int, Action] = {}
    if "call" in transcript.authors:
        for row, author in enumerate(transcript.authors):
            if author == "call":
                actions[row] = Action(row, transcript.names[row] or "a tool", call_shapes[transcript.texts[row]])
            elif (call_row := transcript.call_rows[row]) is not None:
                actions[call_row].result = transcript.texts[row]
                actions[call_row].result_row = row
    if edit_actions := [action for action in actions.values() if action.shape.edits]:
        _mark_unconfirmed_edits(edit_actions)
        _mark_shell_reads(actions, edit_actions)
    return list(actions.values())


def _mark_shell_reads(actions: Mapping[int, Action], edit_actions: Sequence[Action]) -> None:
    if any(action.shape.is_read and not action.is_acknowledged for action in actions.values()):
        return  # An agent that has a tool for reading uses the shell for searches, whose lines are not consecutive.
    calls = {
        row: ShellCall(action.shape.command, action.result)
        for row, action in actions.items()
        if action.shape.command and action.result and not action.is_acknowledged
    }
    edits = (edit for action in edit_actions for edit in action.shape.edits)
    for row, path in find_shell_reads(calls, edits).items():
        actions[row].shape = replace(actions[row].shape, paths=(path,), is_read=True)


def _mark_unconfirmed_edits(edits: Sequence[Action]) -> None:
    """A client that declines an edit answers in words of its own, which need not mention an error."""
    unnamed = []
    confirming_tools = set()
    for action in edits:
        if action.shape.paths[0].rpartition("/")[2] not in (action.result or ""):
            unnamed.append(action)
        elif not action.has_failed:
            confirming_tools.add(action.name)
    for action in unnamed:
        action.is_unconfirmed = action.name in confirming_tools


def find_boilerplate(actions: Sequence[Action]) -> dict[str, set[str]]:
    """Return, for each tool, the lines that most of its multi-line results start or end with."""
    samples = defaultdict[str, list[str]](list)
    for action in actions:
        if action.result and "\n" in action.result and len(samples[action.name]) < _BOILERPLATE_SAMPLE_SIZE:
            samples[action.name].append(action.result)
    boilerplate = {}
    for name, results in samples.items():
        counts = Counter(line for result in results for line in set(_get_edge_lines(result)))
        min_count = max(len(results) // 2, _MIN_BOILERPLATE_COUNT)
        boilerplate[name] = {line for line, count in counts.items() if count >= min_count}
    return boilerplate


def describe_outcome(action: Action, boilerplate: Mapping[str, set[str]]) -> str:
    """Return how `action` ended, on one line: a short result itself, or the size and decisive lines of a long one."""
    if action.result is None:
        return "no result"
    result = action.result
    all_lines = _get_edge_lines(result)
    lines = [line for line in all_lines if line not in boilerplate.get(action.name, ())] or all_lines[:1]
    if action.shape.edits and action.first_line:
        lines = [action.first_line]
    if not lines:
        return "empty result"
    for path in action.shape.paths:
        lines = [line.replace(path, path.rpartition("/")[2]) for line in lines]
    if action.shape.edits:
        return clip_line(lines[0].partition(". ")[0], _MAX_OUTCOME_CHARACTERS)
    text = " ".join(lines)
    if len(result) <= 2 * _EDGE_CHARACTERS and len(text) <= _MAX_OUTCOME_CHARACTERS:
        return text
    line_count = result.count("\n") + 1
    if line_count == 1:
        is_data = result.startswith(("{", "[")) and not action.has_failed
        return "data" if is_data else clip_line(result, _MAX_OUTCOME_CHARACTERS)
    if action.shape.is_read and not action.has_failed:
        return f"{line_count:,} lines"
    verdict = next((line for line in reversed(lines) if _is_verdict(line)), "")
    if verdict and verdict != lines[-1]:
        ending = f"{clip_line(verdict, _MAX_OUTCOME_CHARACTERS)} {GAP_MARKER} "
        return f"{line_count:,} lines, with: {ending}{clip_line(lines[-1], _MAX_OUTCOME_CHARACTERS // 2)}"
    return f"{line_count:,} lines, ending: {clip_line(lines[-1], _MAX_OUTCOME_CHARACTERS)}"


def _is_verdict(line: str) -> bool:
    return bool(_FAILURE.search(line.lower()) or ("pass" in line and _TEST_COUNT.search(line)))


def is_silent(action: Action, boilerplate: Mapping[str, set[str]]) -> bool:
    """Whether the result has no content of its own, as after a command that changes something."""
    return action.is_acknowledged and set(_get_edge_lines(action.result or "")) <= boilerplate.get(action.name, set())


def _get_edge_lines(text: str) -> list[str]:
    """Return the first and the last lines of `text` that have a letter or a digit."""
    if len(text) <= 2 * _EDGE_CHARACTERS:
        lines = text.split("\n")
    else:
        lines = text[:_EDGE_CHARACTERS].split("\n")[:-1] + text[-_EDGE_CHARACTERS:].split("\n")[1:]
    return list(map(str.strip, filter(_WORD_CHARACTER.search, lines or [text[:_EDGE_CHARACTERS]])))


_actions: MemoizingCache[Transcript, Sequence[Action]] = MemoizingCache(
    _pair_calls, lambda _, actions: _ACTION_BYTES * len(actions), lambda transcript, _: transcript
)
