"""Describes a history selection for the report."""

from collections.abc import Collection, Iterator

from windowfit.fitting.conversation.turns import iter_result_texts
from windowfit.fitting.cuts import Cut
from windowfit.fitting.sections.history.budget import HistorySelection


def describe_cuts(history: HistorySelection, recalled_indexes: Collection[int]) -> Iterator[Cut]:
    """Yield a cut for each run of dropped turns, and for each shortened text."""
    conversation, digest = history.conversation, history.digest
    substitute = "the digest" if digest and (digest.earlier_lines or digest.step_lines) else "a marker"
    for first_turn, stop_turn in conversation.iter_unpinned_runs(0, history.cut_turn):
        indexes = range(conversation.starts[first_turn], conversation.starts[stop_turn])
        reason = f"oldest turns; {substitute} stands in"
        if recalled_count := sum(index in indexes for index in recalled_indexes):
            reason += f", with {recalled_count} recalled"
        place = f"{conversation.messages_key}[{indexes.start}:{indexes.stop}]"
        yield Cut("history", place, "dropped", conversation.count_turns(first_turn, stop_turn), 0, reason, indexes)
    for index, replacements in sorted(history.replacements.items()):
        results = set(iter_result_texts([conversation.messages[index]]))
        is_newest = conversation.find_turn(index) == conversation.newest_step
        for text, shorter_text in replacements.items():
            if "omitted" not in shorter_text:
                reason = "written more compactly, with no content removed"
            else:
                reason = "old and long" if text in results and not is_newest else "too large to stay whole"
            yield Cut(
                section="tool_results" if text in results else "history",
                place=f"{conversation.messages_key}[{index}]",
                action="shortened",
                before=conversation.counter.count_estimate(text),
                after=conversation.counter.count_estimate(shorter_text),
                reason=reason,
                messages=range(index, index + 1),
            )
