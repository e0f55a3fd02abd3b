"""Lists the parts of a request as rows for display, each with the cuts that affect it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from windowfit.documents import Document
from windowfit.fitting.cuts import Cut
from windowfit.messages import Part, Prompt, Reasoning, ToolCall, ToolResult

_MAX_TEXT_LENGTH = 4000


class _RowKey(NamedTuple):
    collection: str
    item: str | int


def build_outline(
    prompt: Prompt, documents: Sequence[Document] = (), cuts: Sequence[Cut] = (), *, truncates_text: bool = True
) -> list[dict[str, Any]]:
    """Return a row for each tool, instruction, message and document.

    The `status` of a row is `kept` or the action of a cut, and its `cuts` are indexes into `cuts`.
    """
    cut_indexes_by_key = _index_cuts(cuts)

    def build_row(kind: str, text: str, key: _RowKey | None = None) -> dict[str, Any]:
        cut_indexes = cut_indexes_by_key.get(key, []) if key else []
        status = _get_status([cuts[index] for index in cut_indexes])
        return {
            "kind": kind,
            "text": _truncate_middle(text) if truncates_text else text,
            "status": status,
            "cuts": cut_indexes,
        }

    rows = [build_row("tool", f"{tool.name}: {tool.description}", _RowKey("tools", tool.name)) for tool in prompt.tools]
    rows += [build_row("system", text) for text in prompt.instructions]
    for index, message in enumerate(prompt.messages):
        kind = "result" if message.role == "tool" else message.role
        rows.append(build_row(kind, _format_parts(message.parts), _RowKey("messages", index)))
    for document in documents:
        text = f"{document.title or document.id}: {document.text}"
        rows.append(build_row("document", text, _RowKey("documents", str(document.id))))
    return rows


def _index_cuts(cuts: Sequence[Cut]) -> dict[_RowKey, list[int]]:
    cut_indexes_by_key: dict[_RowKey, list[int]] = {}
    for cut_index, cut in enumerate(cuts):
        if cut.section in ("tools", "documents"):
            cut_indexes_by_key.setdefault(_RowKey(cut.section, cut.place), []).append(cut_index)
        for message_index in cut.messages or ():
            cut_indexes_by_key.setdefault(_RowKey("messages", message_index), []).append(cut_index)
    return cut_indexes_by_key


def _get_status(cuts: list[Cut]) -> str:
    if any(cut.action == "dropped" for cut in cuts):
        return "dropped"
    return cuts[0].action if cuts else "kept"


def _truncate_middle(text: str) -> str:
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    half_length = _MAX_TEXT_LENGTH // 2
    return (
        f"{text[:half_length]}\n[The preview omits {len(text) - _MAX_TEXT_LENGTH:,} characters]\n{text[-half_length:]}"
    )


def _format_parts(parts: Sequence[Part]) -> str:
    return "\n".join(map(_format_part, parts))


def _format_part(part: Part) -> str:
    match part:
        case str():
            return part
        case ToolCall():
            return f"{part.name}({part.arguments})"
        case ToolResult():
            return _format_parts(part.content)
        case Reasoning():
            return f"[reasoning] {part.text}"
        case _:
            return f"[{part.kind}]"
