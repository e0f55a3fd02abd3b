"""Reads what a tool call does from the shape of its arguments. No tool name plays a part."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any, NamedTuple

from windowfit.cache import MemoizingCache
from windowfit.fitting.text.markup import GAP_MARKER

_MAX_PATH_CHARACTERS = 400
_MAX_VALUE_CHARACTERS = 160
_MAX_SUMMARY_CHARACTERS = 320
_MIN_SHARED_KEY_CHARACTERS = 3
_MAX_COMPARED_KEYS = 12
_MAX_NESTING = 4

_PATH_KEY = re.compile(r"path|file(?:_?name)?$", re.IGNORECASE)
_PATH = re.compile(r"(?![a-z]+://)[\w~./\\:+-]*(?:[/\\][\w.@+-]+|[\w+-]\.[A-Za-z]\w{0,7})")
_PATCH_HEADER = re.compile(r"^(?:\*\*\* \w+ File: |\+\+\+ (?:b/)?(?!/dev/null))([^\t\r\n]+)", re.MULTILINE)
_CHECKLIST_ITEM = re.compile(r"^[ \t]*(?:[-*] |\d+\. )?\[[ xX~-]\] \S", re.MULTILINE)
_ENUM_VALUE = re.compile(r"[A-Za-z][A-Za-z_-]{1,19}")


class TextEdit(NamedTuple):
    """A change to a file. If `old_text` is None, the call does not say what `new_text` replaces."""

    path: str
    old_text: str | None
    new_text: str
    is_whole_file: bool = False


@dataclass(frozen=True, slots=True)
class CallShape:
    """What the arguments of one call show."""

    summary: str
    """The arguments on one line, without file contents."""
    paths: tuple[str, ...] = ()
    edits: tuple[TextEdit, ...] = ()
    plan: str = ""
    """A list of tasks, each with its status."""
    note: str = ""
    """Prose that is the call's only argument, such as a proposal or a thought."""
    is_read: bool = False
    """Whether the call only names one file, perhaps with a range or a mode."""
    is_lookup: bool = False
    """Whether the call only names one thing that is not a file."""
    is_question: bool = False
    command: str = ""
    """The first short line of several words, in a call that names no file."""


def _parse_shape(arguments_text: str) -> CallShape:
    try:
        arguments = json.loads(arguments_text)
    except ValueError, RecursionError:
        arguments = None
    if not isinstance(arguments, dict):
        arguments = {"input": arguments_text}  # A custom tool takes free text.
    strings = list(_iter_strings(arguments))
    if patch_edits := [edit for text in strings if "\n" in text for edit in _parse_patch(text)]:
        paths = tuple(dict.fromkeys(edit.path for edit in patch_edits))
        return CallShape(", ".join(paths), paths, tuple(patch_edits))

    path_key = _find_path_key(arguments)
    if path_key is not None:
        path = arguments[path_key]
        others = {key: value for key, value in arguments.items() if key != path_key}
        if edits := tuple(_iter_edits(path, others)):
            return CallShape(path, (path,), edits)
        # A second text is a pattern or an instruction, unless it only selects a mode.
        texts = [value for key, value in others.items() if isinstance(value, str) and not _is_mode(key, value)]
        summary = f"{path} {_summarize_arguments(others, has_keys=True)}".rstrip()
        return CallShape(summary, (path,), is_read=not texts)

    summary = _summarize_arguments(arguments, has_keys=len(arguments) > 1)
    only_text = strings[0] if len(strings) == 1 else ""
    return CallShape(
        summary,
        plan=_find_plan(arguments, strings),
        note=only_text if len(only_text) > _MAX_VALUE_CHARACTERS and _is_prose(only_text) else "",
        is_lookup=bool(only_text) and not re.search(r"\s|://", only_text),
        is_question=any(text.rstrip().endswith(("?", "？")) for text in strings),
        command=next((text for text in strings if " " in text and _is_short_line(text)), ""),
    )


call_shapes: MemoizingCache[str, CallShape] = MemoizingCache(_parse_shape, lambda text, _: 500 + 3 * len(text))
"""Maps the arguments of a call, as text, to their shape."""


def clip_line(text: str, max_characters: int) -> str:
    """Return the start of `text` on one line, with a marker if more follows."""
    line = " ".join(text[: 2 * max_characters].split())
    if len(line) <= max_characters and len(text) <= 2 * max_characters:
        return line
    end = line.rfind(" ", max_characters // 2, max_characters + 1)
    return f"{line[: end if end > 0 else max_characters]} {GAP_MARKER}"


def _iter_strings(value: Any, depth: int = 0) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) and depth < _MAX_NESTING:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item, depth + 1)


def _is_mode(key: str, value: str) -> bool:
    """Whether an argument selects what a tool with several functions does, as `"command": "view"` does."""
    return bool(_ENUM_VALUE.fullmatch(value)) and not re.search("pattern|query|regex|search", key, re.IGNORECASE)


def _is_prose(text: str) -> bool:
    """Code and commands have far more punctuation than prose."""
    return len(re.findall(r"[=;|&$<>{}\\]", text)) * 100 < len(text)


def _is_short_line(text: str) -> bool:
    return 0 < len(text) <= _MAX_PATH_CHARACTERS and "\n" not in text


def _find_path_key(arguments: dict[str, Any]) -> str | None:
    candidates = {key: value for key, value in arguments.items() if isinstance(value, str) and _is_short_line(value)}
    named_key = next((key for key in candidates if _PATH_KEY.search(key)), None)
    if named_key is not None:
        return named_key
    if any(isinstance(value, list) and str in map(type, value) for value in arguments.values()):
        return None  # A command as a list of words, with its working directory.
    # A path under another name counts only as the first text: a later one is a command's directory, or a value.
    for key, value in candidates.items():
        if not _is_mode(key, value):
            is_first = next(iter(_iter_strings(arguments))) == value or len(candidates) < len(arguments)
            return key if is_first and _PATH.fullmatch(value) else None
    return None


def _iter_edits(path: str, arguments: dict[str, Any]) -> Iterator[TextEdit]:
    texts = {key: value for key, value in arguments.items() if isinstance(value, str)}
    for value in arguments.values():
        if isinstance(value, list):
            for item in value:
                if isinstance(item, dict):
                    yield from _iter_edits(path, {key: text for key, text in item.items() if isinstance(text, str)})
    if pair := _find_replacement(texts):
        yield TextEdit(path, *pair)
    elif payloads := [text for text in texts.values() if "\n" in text or len(text) > _MAX_VALUE_CHARACTERS]:
        has_position = any(type(value) is int for value in arguments.values())
        yield TextEdit(path, None, max(payloads, key=len), is_whole_file=not has_position)
    elif "content" in texts:
        yield TextEdit(path, None, texts["content"], is_whole_file=True)


def _find_replacement(texts: dict[str, str]) -> tuple[str, str] | None:
    """Return the old and the new text of an edit. Their keys are alike, or else they are the only two texts."""
    for first, second in combinations(islice(texts, _MAX_COMPARED_KEYS), 2):
        size = _MIN_SHARED_KEY_CHARACTERS
        if first[:size] == second[:size] or first[-size:] == second[-size:] or {first, second} == {"old", "new"}:
            is_reversed = "old" in second.lower() or "new" in first.lower()
            return (texts[second], texts[first]) if is_reversed else (texts[first], texts[second])
    contents = [text for key, text in texts.items() if not _is_mode(key, text)]
    if len(contents) == 2 and all(re.search(r"\s", text) for text in contents) and _share_words(*contents):
        return contents[0], contents[1]
    return None


def _share_words(first: str, second: str) -> bool:
    first_words, second_words = set(first.split()), set(second.split())
    return 2 * len(first_words & second_words) >= min(len(first_words), len(second_words))


def _parse_patch(text: str) -> Iterator[TextEdit]:
    """Yield an edit for each hunk of a unified diff, or of a patch with `*** Update File:` headers."""
    headers = list(_PATCH_HEADER.finditer(text))
    ends = [header.start() for header in headers[1:]] + [len(text)]
    for header, end in zip(headers, ends, strict=False):
        hunks = [_parse_hunk(hunk) for hunk in re.split(r"(?m)^@@.*$", text[header.end() : end])]
        hunks = [hunk for hunk in hunks if any(hunk)] or [("", "")]
        for old_text, new_text in hunks:
            yield TextEdit(header[1].strip(), old_text or None, new_text)


def _parse_hunk(hunk: str) -> tuple[str, str]:
    lines = [line for line in hunk.split("\n") if line[:1] in (" ", "+", "-") and not line.startswith("--- ")]
    old_text = "\n".join(line[1:] for line in lines if line[0] != "+")
    return old_text, "\n".join(line[1:] for line in lines if line[0] != "-")


def _find_plan(arguments: dict[str, Any], strings: Sequence[str]) -> str:
    """A plan is a Markdown checklist, or a list of flat records that each have a sentence and a status."""
    for text in strings:
        if _CHECKLIST_ITEM.search(text):
            return text.strip()
    for value in arguments.values():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            lines = list(map(_format_plan_item, value))
            if all(lines) and any(_is_sentence(text) for text in _iter_strings(value)):
                return "\n".join(lines)
    return ""


def _is_sentence(text: str) -> bool:
    return " " in text or not text.isascii()


def _format_plan_item(item: dict[str, Any]) -> str:
    if any(
        isinstance(value, dict) or (isinstance(value, list) and dict in map(type, value)) for value in item.values()
    ):
        return ""
    texts = [value for value in item.values() if isinstance(value, str)]
    statuses = [text for text in texts if _ENUM_VALUE.fullmatch(text) and not text.istitle()]
    statuses += [key if value else f"not {key}" for key, value in item.items() if isinstance(value, bool)]
    descriptions = [text for text in texts if text not in statuses]
    if not statuses or not descriptions:
        return ""
    description = next(filter(_is_sentence, descriptions), max(descriptions, key=len))
    return f"- ({', '.join(statuses)}) {' '.join(description.split())}"


def _summarize_arguments(arguments: dict[str, Any], has_keys: bool) -> str:
    pieces = []
    for key, value in arguments.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
        text = clip_line(text, _MAX_VALUE_CHARACTERS)
        pieces.append(f"{key}={text}" if has_keys or not isinstance(value, str) else text)
    return clip_line(", ".join(pieces), _MAX_SUMMARY_CHARACTERS)
