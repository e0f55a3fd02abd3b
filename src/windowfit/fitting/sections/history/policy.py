"""Fills the sections that come from the conversation: history, tool results, the digest and recall."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from windowfit.fitting.allocation import Allocation, Demand, SectionBounds
from windowfit.fitting.limits import Limits
from windowfit.fitting.sections.base import SEPARATOR_TOKENS, FitContext, SectionPolicy
from windowfit.fitting.sections.history import cutter
from windowfit.fitting.sections.history.budget import HistoryBudget, HistorySelection
from windowfit.fitting.sections.history.cuts import describe_cuts
from windowfit.fitting.sections.history.turn_sizes import count_protected_tokens
from windowfit.fitting.selection import Selection, SummaryState, TextBlock
from windowfit.flow import Flow
from windowfit.messages import Tool

if TYPE_CHECKING:
    from windowfit.fitting.sections.history.recall import Recalled

_MAX_LATEST_TOKENS = 6000
_LATEST_SHARE = 0.21
_UNCACHED_LATEST_SHARE = 0.06
_MAX_EXTRA_RECALL_TOKENS = 8000
"""Recall is billed at full price on every turn, so it does not fill a very large window."""
_MAX_AGENT_RECALL_TOKENS = 800
_UNCONDITIONAL_RECALL_SHARE = 0.2
_MIN_RECALL_USE = 0.8
"""Without caching, the latest turns take the rest of a recall reserve that is used less than this."""
_SUMMARY_LABEL_TOKENS = 30


class HistoryPolicy(SectionPolicy):
    _history_budget: HistoryBudget
    _history: HistorySelection

    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        self._summary = SummaryState(context.options.summary)

    def measure_demands(self, available_tokens: int, bounds: Mapping[str, SectionBounds]) -> dict[str, Demand]:
        conversation = self.context.conversation
        total_tokens = conversation.count_up_to(max(available_tokens, 0))
        protected_tokens = min(count_protected_tokens(conversation), total_tokens)
        requested_tokens = total_tokens - protected_tokens
        result_tokens = 0
        if conversation.result_sizes:  # A split by bytes is enough: both shares end up in one budget for the turns.
            result_tokens = requested_tokens * sum(conversation.result_sizes.values()) // conversation.offsets[-1]
            result_tokens = max(min(result_tokens, requested_tokens - bounds["history"].min_tokens), 0)
        return {
            "tool_results": Demand(result_tokens),
            "history": Demand(requested_tokens - result_tokens, protected_tokens=protected_tokens),
        }

    def select_content(self, allocation: Allocation) -> Selection:
        self._history_budget = self._build_history_budget(allocation)
        self._history = cutter.select_history(self.context.conversation, self._history_budget)
        return Selection(self._history.token_count + self._history.recall_tokens)

    def complete_selection(self, selection: Selection, unused_tokens: int, limits: Limits) -> Flow[Selection]:
        history, recalled = self._recall_texts(self._history, self._history_budget, unused_tokens)
        conversation = history.conversation
        blocks = []
        notes = []
        if history.digest:
            summary_text = ""
            if history.summary_tokens:
                summary_text, note = yield from self._update_summary(history, limits)
                notes = [note] if note else []
            earlier_text, steps_text = history.digest.render_texts(self.context.counter, summary_text)
            if history.request_index is None:
                blocks.append(TextBlock("digest", "history_start", earlier_text))
            elif not (history.digest.earlier_lines or history.digest.step_lines or summary_text):
                blocks.append(TextBlock("digest", "after_message", earlier_text, message_index=history.request_index))
            else:
                blocks.append(TextBlock("digest", "before_message", earlier_text, message_index=history.request_index))
                blocks.append(TextBlock("digest", "after_message", steps_text, message_index=history.request_index))
        token_count = history.token_count
        recalled_indexes: tuple[int, ...] = ()
        if recalled:
            blocks.append(TextBlock("recall", "question", recalled.text))
            token_count += recalled.token_count
            recalled_indexes = recalled.indexes
        replacements = {
            index: texts
            for index, texts in history.replacements.items()
            if conversation.is_sent(index, history.cut_turn)
        }
        history = replace(history, replacements=replacements)
        return Selection(
            token_count,
            lambda: list(describe_cuts(history, recalled_indexes)),
            blocks,
            cut_turn=history.cut_turn,
            retained_turns=conversation.pinned_turns,
            replacements=replacements,
            notes=notes,
            summary=self._summary,
        )

    def _build_history_budget(self, allocation: Allocation) -> HistoryBudget:
        budget = self.context.budget
        bounds, demands = allocation.bounds, allocation.demands
        stable_budget = self._get_stable_budget(allocation)
        latest_tokens = bounds["history"].min_tokens
        if "history" not in budget.sections or budget.sections["history"].min is None:
            latest_share = _LATEST_SHARE if budget.cache else _UNCACHED_LATEST_SHARE
            latest_tokens = min(latest_tokens, int(stable_budget * latest_share), _MAX_LATEST_TOKENS)
        protected_tokens = demands["history"].protected_tokens
        return HistoryBudget(
            max_tokens=allocation.available_tokens + protected_tokens - sum(allocation.variable_shares.values()),
            uncut_tokens=protected_tokens
            + demands["history"].requested_tokens
            + demands["tool_results"].requested_tokens,
            stable_budget=stable_budget,
            latest_tokens=latest_tokens,
            max_history_tokens=bounds["history"].max_tokens,
            max_result_tokens=bounds["tool_results"].max_tokens,
            min_result_tokens=bounds["tool_results"].min_tokens,
            cuts_results_first=budget.cut_order.index("tool_results") < budget.cut_order.index("history"),
            uses_cache=budget.cache,
            has_summary=self.context.options.summarize is not None or self._summary.value is not None,
            read_only_tools=_find_annotated_tools(self.context.request.prompt.tools, is_read_only=True),
            writing_tools=_find_annotated_tools(self.context.request.prompt.tools, is_read_only=False),
        )

    def _get_stable_budget(self, allocation: Allocation) -> int:
        """Return the tokens for unpinned turns, as a figure that the newest turns and the question do not change."""
        conversation, step_tokens = self.context.conversation, allocation.step_tokens
        stable_budget = allocation.stable_budget
        for name, share in allocation.variable_shares.items():
            is_at_minimum = share <= allocation.bounds[name].min_tokens
            stable_budget -= share if is_at_minimum else share + -share % step_tokens
        # A first question stays for as long as its task runs. Any later one is among the newest turns.
        for turn in conversation.pinned_turns:
            if turn < conversation.question_turn or conversation.starts[turn] == conversation.history_start:
                stable_budget -= conversation.count_turns(turn, turn + 1)
        return max(stable_budget, step_tokens)

    def _recall_texts(
        self, history: HistorySelection, history_budget: HistoryBudget, unused_tokens: int
    ) -> tuple[HistorySelection, Recalled | None]:
        """Return what is recalled, and the history, which is selected again if recall leaves its reserve unused."""
        conversation = history.conversation
        question_index = conversation.question_index or 0
        shortened_indexes = [
            index
            for index in sorted(history.replacements)
            if index < question_index and conversation.is_sent(index, history.cut_turn)
        ]
        is_tool_loop = conversation.newest_step is not None
        if is_tool_loop or history_budget.max_history_tokens is not None:
            unused_tokens = 0  # In a tool loop, a change before the question would bill the whole loop again.
        elif history_budget.uses_cache:
            unused_tokens = min(unused_tokens, _MAX_EXTRA_RECALL_TOKENS)
        previous_request = conversation.find_request(conversation.question_turn - 1) or 0
        recent_index = next((index for index in reversed(shortened_indexes) if index >= previous_request), None)
        if conversation.is_agent_run and history_budget.uses_cache and recent_index is None:
            unused_tokens = min(unused_tokens, _MAX_AGENT_RECALL_TOKENS)
        if not (history.recall_tokens or (unused_tokens and (history.digest or shortened_indexes))):
            return history, None
        from windowfit.fitting.sections.history.recall import RecallQuery, recall_texts

        reserve = history.recall_tokens + unused_tokens
        extra_tokens = 0
        if history_budget.uses_cache and not is_tool_loop:  # Only a good match gets all of the reserve.
            extra_tokens = reserve - int(history.recall_tokens * _UNCONDITIONAL_RECALL_SHARE)
            reserve -= extra_tokens
        query = RecallQuery(
            question=conversation.question,
            reserved_tokens=reserve - SEPARATOR_TOKENS,
            extra_tokens=extra_tokens,
            counter=self.context.counter,
            quoted_indexes=history.digest.whole_indexes if history.digest else frozenset(),
            recent_index=recent_index,
            is_agent_run=conversation.is_agent_run,
        )
        transcript = conversation.get_dropped_transcript(
            min(history.cut_turn, conversation.question_turn), shortened_indexes
        )
        recalled = recall_texts(transcript, query, self.context.options.get_scorer("history"))
        is_first_pass = history_budget.recall_tokens is None
        if (
            not history_budget.uses_cache
            and is_first_pass
            and recalled.token_count < _MIN_RECALL_USE * history.recall_tokens
        ):
            recall_tokens = recalled.token_count + SEPARATOR_TOKENS if recalled.text else 0
            history_budget = replace(history_budget, recall_tokens=recall_tokens)
            return self._recall_texts(
                cutter.select_history(conversation=self.context.conversation, budget=history_budget), history_budget, 0
            )
        return history, recalled

    def _update_summary(self, history: HistorySelection, limits: Limits) -> Flow[tuple[str, str | None]]:
        """Return the summary's text and a note for the report. Its value and cost carry over to the next attempt."""
        from windowfit.fitting.summaries import update_summary

        conversation, state = self.context.conversation, self._summary
        allowance = limits.summary_allowance
        if allowance and state.cost:
            allowance -= state.cost
        dropped_messages = [
            conversation.messages[index] for span in conversation.get_dropped_ranges(history.cut_turn) for index in span
        ]
        task = conversation.question if conversation.question_turn < history.cut_turn else ""
        update = yield from update_summary(
            dropped_messages,
            state.value,
            self.context.options.summarize,
            history.summary_tokens - _SUMMARY_LABEL_TOKENS,
            self.context.counter,
            allowance,
            limits,
            task,
        )
        cost = None if state.cost is None or update.cost is None else state.cost + update.cost
        self._summary = SummaryState(update.value, state.token_count + update.input_tokens + update.output_tokens, cost)
        return update.text, update.note


def _find_annotated_tools(tools: Sequence[Tool], is_read_only: bool) -> frozenset[str]:
    """Return the names of the tools whose MCP annotation `readOnlyHint` has the value `is_read_only`."""
    names = set()
    for tool in tools:
        definition = tool.source.get(tool.kind, tool.source)
        annotations = definition.get("annotations") if isinstance(definition, Mapping) else None
        if isinstance(annotations, Mapping) and annotations.get("readOnlyHint") is is_read_only:
            names.add(tool.name)
    return frozenset(names)
