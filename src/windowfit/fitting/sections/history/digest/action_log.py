"""The agent's own state: its plan, the instructions and answers that it obtained, and one line for each call."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

from windowfit.fitting.conversation.actions import Action, is_silent
from windowfit.fitting.references import format_message_reference
from windowfit.fitting.sections.history.digest.draft import DigestDraft
from windowfit.fitting.sections.history.labels import format_row
from windowfit.fitting.text.markup import format_labeled_text
from windowfit.fitting.text.shortening import shorten_text

_MAX_ANSWER_CHARACTERS = 800
_MIN_EXCERPT_TOKENS = 60
_LABEL_TOKENS = 12
_MIN_UNLISTED_CALLS = 10
_MAX_COUNTED_TOOLS = 12
_MIN_ACKNOWLEDGED_SHARE = 0.8
_RARE_TOOL_SHARE = 0.1


def add_plan(draft: DigestDraft) -> None:
    """Add the latest task list of each tool that keeps one."""
    latest_plans = {action.name: action for action in draft.actions if action.shape.plan and not action.has_failed}
    for action in draft.following_actions:
        if action.shape.plan:
            latest_plans.pop(action.name, None)
    for action in sorted(latest_plans.values(), key=lambda action: -action.row):
        draft.add_entry(
            action.row, format_labeled_text(f"call to {action.name}", f"The latest list:\n{action.shape.plan}"), True
        )


def add_guidance(draft: DigestDraft) -> None:
    """Add the skills that were loaded, and the answers that a tool returned to a question, newest first."""
    for action, _ in _merge_repeats(draft.actions):
        if action.result is None or action.result_row is None:
            continue
        is_answer = action.shape.is_question and len(action.result) <= _MAX_ANSWER_CHARACTERS
        if not (is_answer or action.loads_instructions) or draft.is_tier_full:
            continue
        if not draft.add_entry(action.row, format_call(draft, action)):
            continue
        if draft.add_entry(action.result_row, format_row(draft.transcript, action.result_row), is_whole=True):
            continue
        if draft.available_tokens >= _MIN_EXCERPT_TOKENS:
            excerpt = shorten_text(action.result, draft.available_tokens - _LABEL_TOKENS, draft.counter)
            draft.add_entry(action.result_row, format_row(draft.transcript, action.result_row, excerpt))


def add_changes(draft: DigestDraft, read_only_tools: Collection[str], writing_tools: Collection[str]) -> None:
    """Add a line for each file that was edited, and then for each other call that seems to have changed something.

    A tool's annotations decide where it has any. Otherwise, a call that is only acknowledged counts as a change.
    """
    merged = [(action, count) for action, count in _merge_repeats(draft.actions) if action.name not in read_only_tools]
    _add_lines(draft, [(action, count) for action, count in merged if action.shape.edits])
    writing_tools = {*writing_tools, *_find_acknowledging_tools(draft.actions)}
    other_changes = [
        (action, count)
        for action, count in merged
        if action.name in writing_tools or is_silent(action, draft.boilerplate)
    ]
    _add_lines(draft, _interleave_tools(other_changes))


def add_other_calls(draft: DigestDraft) -> None:
    """Add a line for each remaining call, newest first."""
    _add_lines(draft, _interleave_tools(_merge_repeats(draft.actions)))


def add_call_totals(draft: DigestDraft) -> None:
    """End with the number of calls of each tool, so that a partial log is not taken for the whole."""
    if sum(action.row not in draft.entries for action in draft.actions) >= _MIN_UNLISTED_CALLS:
        counts = Counter(action.name for action in draft.actions).most_common(_MAX_COUNTED_TOOLS)
        totals = ", ".join(f"{name} {count}" for name, count in counts)
        draft.add_entry(len(draft.transcript.texts), format_labeled_text("all omitted calls", totals))


def format_call(draft: DigestDraft, action: Action, outcome: str = "", count: int = 1) -> str:
    text = action.shape.summary
    if count > 1:
        text += f" ({count} calls)"
    if outcome:
        text += f" → {'last: ' if count > 1 else ''}{outcome}"
    if outcome and draft.has_references and action.result_row is not None and not action.is_acknowledged:
        text += f" (ref {format_message_reference(draft.transcript.indexes[action.result_row])})"
    return format_labeled_text(f"call to {action.name}", text)


def _find_acknowledging_tools(actions: Sequence[Action]) -> set[str]:
    """Return the tools that mostly return a short notice and no data."""
    call_counts = Counter(action.name for action in actions)
    counts = Counter(action.name for action in actions if action.is_acknowledged and not action.shape.note)
    return {name for name, count in counts.items() if count >= _MIN_ACKNOWLEDGED_SHARE * call_counts[name]}


def _merge_repeats(actions: Sequence[Action]) -> list[tuple[Action, int]]:
    """Return the last of each group of like calls with the size of the group, newest first."""
    latest: dict[tuple[str, str, bool], Action] = {}
    counts = Counter[tuple[str, str, bool]]()
    for action in reversed(actions):
        shape = action.shape
        if not shape.plan:
            key = action.name, shape.summary, bool(shape.edits) and action.has_failed
            latest.setdefault(key, action)
            counts[key] += 1
    return [(action, counts[key]) for key, action in latest.items()]


def _interleave_tools(merged: Sequence[tuple[Action, int]]) -> list[tuple[Action, int]]:
    """Put the newest call of every tool first, so that a rare call is not displaced by many calls of another tool."""
    by_tool = defaultdict[str, list[tuple[Action, int]]](list)
    for action, count in merged:
        by_tool[action.name].append((action, count))
    newest_rows = {action.row for (action, _), *_ in by_tool.values()}
    rare_rows = {
        action.row for calls in by_tool.values() if len(calls) <= _RARE_TOOL_SHARE * len(merged) for action, _ in calls
    }
    return sorted(merged, key=lambda pair: (pair[0].row not in newest_rows, pair[0].row not in rare_rows))


def _add_lines(draft: DigestDraft, merged: Iterable[tuple[Action, int]]) -> None:
    for action, count in merged:
        if draft.is_tier_full:
            return
        if action.row not in draft.entries:
            draft.add_entry(action.row, format_call(draft, action, draft.describe_outcome(action), count))
