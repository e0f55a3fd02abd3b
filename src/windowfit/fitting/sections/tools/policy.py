"""Connects the tool selector to the pipeline, and gives it a share that does not change during a task."""

from collections.abc import Mapping
from dataclasses import replace

from windowfit.fitting.allocation import Allocation, Demand, SectionBounds
from windowfit.fitting.expansion.tool import EXPAND_TOOL_NAME
from windowfit.fitting.pinning import match_tool_names
from windowfit.fitting.sections.base import FitContext, SectionPolicy
from windowfit.fitting.sections.tools.priorities import find_called_tools, find_leading_tools, find_own_tools
from windowfit.fitting.sections.tools.selector import find_protected_tools, select_tools
from windowfit.fitting.selection import Selection

_HEADROOM_SHARE = 0.1
_MIN_HEADROOM_TOKENS = 48
_SUFFICIENT_TOKENS = 3000
"""About 25 definitions. A larger selection seldom has a needed tool that this one lacks."""
_LEADING_TOOLS_DIVISOR = 2
"""If names do not identify the client's own tools, the first tools get this fraction of a sufficient share."""
_MATCHES_DIVISOR = 3
"""Beside the client's own tools, the matches of the question get at least this fraction of the section's `min`."""
_MAX_BYTES_PER_TOKEN = 8


class ToolsPolicy(SectionPolicy):
    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        prompt = context.request.prompt
        kept_patterns = (*context.budget.keep_tools, EXPAND_TOOL_NAME)
        kept_names = match_tool_names((tool.name for tool in prompt.tools), kept_patterns)
        self._prompt = replace(prompt, referenced_tool_names=(*prompt.referenced_tool_names, *kept_names))
        self._token_counts = list(map(context.counter.count_tool, prompt.tools))
        self._protected_indexes = find_protected_tools(self._prompt)
        self._demand = Demand(sum(self._token_counts), self._count_tools([]))

    def measure_demands(self, available_tokens: int, bounds: Mapping[str, SectionBounds]) -> dict[str, Demand]:
        return {"tools": self._demand}

    def select_content(self, allocation: Allocation) -> Selection:
        context, prompt = self.context, self._prompt
        requested_tokens = self._demand.requested_tokens
        if allocation.shares["tools"] >= requested_tokens or self._can_keep_all_tools(allocation):
            return Selection(requested_tokens)

        min_tokens = allocation.bounds["tools"].min_tokens
        own_indexes = find_own_tools(prompt.tools)
        if not own_indexes and min_tokens >= _SUFFICIENT_TOKENS:
            own_indexes = find_leading_tools(self._token_counts, min_tokens // _LEADING_TOOLS_DIVISOR)
        selected = select_tools(
            prompt,
            self._compute_share(allocation, own_indexes),
            context.counter,
            context.options.get_scorer("tools"),
            own_indexes=own_indexes,
            can_defer=context.request.can_defer_tools(),
        )
        return Selection(selected.tokens, lambda: selected.cuts, tools=selected.tools if selected.cuts else None)

    def _count_tools(self, indexes: list[int]) -> int:
        """Return the tokens of the protected tools and of those at `indexes`."""
        return sum(self._token_counts[index] for index in {*self._protected_indexes, *indexes})

    def _can_keep_all_tools(self, allocation: Allocation) -> bool:
        """Return whether all tools fitted when the running task began, and still leave history its `min`."""
        conversation, requested_tokens = self.context.conversation, self._demand.requested_tokens
        if conversation.newest_step is None or requested_tokens > _get_max_share(allocation):
            return False
        remaining_tokens = allocation.available_tokens - requested_tokens
        earlier_runs = list(conversation.iter_unpinned_runs(0, conversation.question_turn))
        earlier_bytes = sum(conversation.offsets[stop] - conversation.offsets[first] for first, stop in earlier_runs)
        if earlier_bytes > _MAX_BYTES_PER_TOKEN * remaining_tokens:  # This spares tokenising a long history.
            return False
        return sum(conversation.count_turns(first, stop) for first, stop in earlier_runs) <= remaining_tokens

    def _compute_share(self, allocation: Allocation, own_indexes: list[int]) -> int:
        """Return the tokens for the selection. For own and called tools, history is cut down to its `min`."""
        share = allocation.shares["tools"]
        min_tokens, max_tokens = allocation.bounds["tools"]
        cut_order = self.context.budget.cut_order
        if own_indexes and max_tokens is None and cut_order.index("tools") < cut_order.index("history"):
            share = min(share, min_tokens)  # A long run ends at this share, so starting there avoids a later change.
        elif self.context.budget.cache:
            share = min(share, self._get_stepped_share(allocation))

        called_indexes = find_called_tools(self._prompt.messages, self._prompt.tools)
        needed_tokens = self._count_tools(own_indexes + called_indexes)
        if own_indexes:
            needed_tokens = max(needed_tokens, self._count_tools(own_indexes) + min_tokens // _MATCHES_DIVISOR)
        max_share = _get_max_share(allocation)
        if needed_tokens > max_share:  # Rounding keeps a small change in the question from changing the selection.
            needed_tokens = max_share - max_share % allocation.step_tokens
        return max(share, needed_tokens)

    def _get_stepped_share(self, allocation: Allocation) -> int:
        """Tools open the cached prefix, so their share shrinks in a few large steps as the conversation grows."""
        conversation, shares = self.context.conversation, allocation.shares
        first_message = conversation.first_user_index
        if first_message is None:
            first_message = conversation.history_start - 1
        initial_tokens = conversation.count_turns(0, conversation.find_turn(first_message) + 1)
        turn_tokens = allocation.demands["history"].protected_tokens + shares["history"] + shares["tool_results"]
        growth = max(turn_tokens - initial_tokens, 0)
        initial_share = allocation.available_tokens - sum(shares.values()) + shares["tools"] + growth
        headroom = max(int(initial_share * _HEADROOM_SHARE), _MIN_HEADROOM_TOKENS)
        while headroom < growth:
            headroom *= 2
        return max(initial_share - headroom, allocation.bounds["tools"].min_tokens)


def _get_max_share(allocation: Allocation) -> int:
    """Return the most that tools can take if history keeps its `min` and the other sections keep their shares."""
    other_tokens = sum(
        share for name, share in allocation.shares.items() if name not in ("tools", "history", "tool_results")
    )
    turn_tokens = sum(allocation.bounds[name].min_tokens for name in ("history", "tool_results"))
    max_share = max(allocation.available_tokens - other_tokens - turn_tokens, 0)
    max_tokens = allocation.bounds["tools"].max_tokens
    return max_share if max_tokens is None else min(max_share, max_tokens)
