"""Selects the tools to send when they do not all fit.

Tools are the start of the cached prefix, so the selection must be stable across turns, although `fit` keeps no state.
The selector therefore replays the conversation: the first question determines the selection, which then changes only
when a turn clearly needs a tool that is missing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest
from sys import getsizeof

from windowfit.cache import MemoizingCache
from windowfit.counting import TokenCounter
from windowfit.fitting.cuts import Cut
from windowfit.fitting.expansion.tool import EXPAND_TOOL_NAME
from windowfit.fitting.sections.tools.descriptions import find_boilerplate, shorten_descriptions
from windowfit.fitting.sections.tools.priorities import find_called_tools
from windowfit.messages import Message, Prompt, Tool, ToolCall, ToolResult
from windowfit.relevance.scorer import Scorer
from windowfit.relevance.tools import ToolIndex, ToolRanking

_REPLAY_STEP_QUESTIONS = 64
"""The replay covers the first question, and one to two times this many of the latest. Its start moves in steps."""
_TOP_MATCHES = 4
"""This many best matches of a question rank ahead of the tools that earlier turns needed."""
_MIN_BUDGET_TO_TOOL_RATIO = 10
"""A top match is sent unshortened only in a budget this many times its size, so that it displaces no other tool."""
_MAX_REJECTED_TOOLS = 8
"""After this many tools have not fitted even when shortened, the budget counts as full."""
_MAX_DEFERRAL_SHARE = 0.5
"""A provider may show the name and description of a deferred tool. Above this share, tools are dropped."""
_IRRELEVANT_REASON = "less relevant than the tools that fit"
_USER_DEFINED_KINDS = ("function", "custom")

_INDEX_BYTES_PER_CHARACTER = 30
_RANKING_OVERHEAD_BYTES = 400
_RANKING_BYTES_PER_MATCH = 40


@dataclass(frozen=True, slots=True)
class SelectedTools:
    """The tools to send, keyed by their index in the request and in that order. A shortened tool is a copy."""

    tools: dict[int, Tool]
    tokens: int
    cuts: list[Cut]


def find_protected_tools(prompt: Prompt) -> list[int]:
    """Return the indexes of the tools that must be sent.

    At least one visible tool is always sent. If no visible tool is protected, the shortest one represents it.
    """
    tools = prompt.tools
    protected_indexes = _find_mandatory_tools(tools, prompt.referenced_tool_names)
    visible_indexes = [index for index, tool in enumerate(tools) if _is_visible_tool(tool)]
    if visible_indexes and not any(_is_visible_tool(tools[index]) for index in protected_indexes):
        protected_indexes.append(
            min(visible_indexes, key=lambda index: len(tools[index].description) + len(repr(tools[index].parameters)))
        )
    return sorted(protected_indexes)


def _is_visible_tool(tool: Tool) -> bool:
    """Return whether `tool` is one of the caller's that the model sees without a search."""
    return not tool.is_deferred and tool.name != EXPAND_TOOL_NAME


def select_tools(
    prompt: Prompt,
    available_tokens: int,
    counter: TokenCounter,
    scorer: Scorer | None = None,
    *,
    own_indexes: Sequence[int] = (),
    can_defer: bool = False,
) -> SelectedTools:
    """Return the tools that `prompt` needs most, within `available_tokens`.

    Protected tools are sent unchanged, even if they exceed `available_tokens`. The tools at `own_indexes` rank ahead of
    weak matches. With `can_defer`, the tools that are not selected are deferred instead of dropped.
    """
    tools = prompt.tools
    token_counts = list(map(counter.count_tool, tools))
    if sum(token_counts) <= available_tokens or not tools:
        return SelectedTools(dict(enumerate(tools)), sum(token_counts), [])

    mandatory_indexes = _find_mandatory_tools(tools, prompt.referenced_tool_names)
    deferred_tools = {}
    if can_defer:
        optional_indexes = set(range(len(tools))).difference(mandatory_indexes)
        deferred_tools = {index: replace(tools[index], is_deferred=True) for index in optional_indexes}
    deferred_tokens = sum(map(counter.count_tool, deferred_tools.values()))
    optional_tokens = max(available_tokens - sum(token_counts[index] for index in mandatory_indexes), 0)
    if deferred_tokens > _MAX_DEFERRAL_SHARE * optional_tokens:
        deferred_tools, deferred_tokens = {}, 0

    replay = _SelectionReplay(
        tools,
        token_counts,
        own_indexes,
        available_tokens=available_tokens - deferred_tokens,
        counter=counter,
        scorer=scorer,
    )
    replay.replay_messages(prompt.messages)
    replay.require_tools(mandatory_indexes)
    selected = replay.selected
    if not any(_is_visible_tool(tools[index]) for index in selected):
        selected = {index: tools[index] for index in find_protected_tools(prompt)}
    return _build_selection(tools, token_counts, deferred_tools | selected, counter)


def _build_selection(
    tools: Sequence[Tool], token_counts: list[int], selected: dict[int, Tool], counter: TokenCounter
) -> SelectedTools:
    cuts = []
    total_tokens = 0
    for index, (tool, tokens) in enumerate(zip(tools, token_counts, strict=True)):
        if index not in selected:
            cuts.append(Cut("tools", tool.name, "dropped", tokens, 0, _IRRELEVANT_REASON))
        elif selected[index] is tool:
            total_tokens += tokens
        else:
            sent_tokens = counter.count_tool(selected[index])
            total_tokens += sent_tokens
            if selected[index].is_deferred:
                cuts.append(Cut("tools", tool.name, "deferred", tokens, sent_tokens, _IRRELEVANT_REASON))
            else:
                cuts.append(Cut("tools", tool.name, "shortened", tokens, sent_tokens, "repeated or long descriptions"))
    return SelectedTools(dict(sorted(selected.items())), total_tokens, cuts)


def _find_mandatory_tools(tools: Sequence[Tool], required_names: Sequence[str]) -> list[int]:
    # A provider's built-in tool has no description to rank it by, and may be the search that loads the deferred tools.
    return [
        index
        for index, tool in enumerate(tools)
        if tool.is_deferred or tool.kind not in _USER_DEFINED_KINDS or tool.name in required_names
    ]


def _get_ranking_size(query: str, ranking: ToolRanking) -> int:
    return getsizeof(query) + _RANKING_OVERHEAD_BYTES + _RANKING_BYTES_PER_MATCH * len(ranking.matches)


class _ToolSetAnalysis:
    """Everything that is derived from a list of tools and reused across turns."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.index = ToolIndex(tools)
        self.boilerplate = find_boilerplate(tool.description for tool in tools)
        self.rankings: MemoizingCache[str, ToolRanking] = MemoizingCache(self.index.rank_tools, _get_ranking_size)


@dataclass(frozen=True, slots=True)
class _ToolSetKey:
    """A cache key that compares tools by the `texts` of their definitions."""

    texts: tuple[str, ...]
    tools: list[Tool] = field(compare=False)


def _analyze_tools(key: _ToolSetKey) -> _ToolSetAnalysis:
    return _ToolSetAnalysis(key.tools)


def _get_analysis_size(key: _ToolSetKey, analysis: _ToolSetAnalysis) -> int:
    """Return the bytes of `key` and the index. `analysis.rankings` is a partition, and is charged separately."""
    return sum(map(getsizeof, key.texts)) + _INDEX_BYTES_PER_CHARACTER * sum(map(len, key.texts))


_analyses = MemoizingCache(_analyze_tools, _get_analysis_size)


def _get_analysis(tools: Sequence[Tool]) -> _ToolSetAnalysis:
    texts = tuple([text for tool in tools for text in (tool.name, tool.description, repr(tool.parameters))])
    key = _ToolSetKey(texts, list(tools))
    analysis = _analyses[key]
    key.tools.clear()  # The cache may retain the key, which must not keep the request alive.
    return analysis


class _SelectionReplay:
    """The selected tools, updated turn by turn. Tools are identified by their index in `tools`."""

    def __init__(
        self,
        tools: Sequence[Tool],
        token_counts: list[int],
        own_indexes: Sequence[int],
        *,
        available_tokens: int,
        counter: TokenCounter,
        scorer: Scorer | None,
    ) -> None:
        self._tools = tools
        self._token_counts = token_counts
        self._available_tokens = available_tokens
        self._counter = counter
        self._scorer = scorer
        self._analysis = _get_analysis(tools)
        self._mandatory_indexes = _find_mandatory_tools(tools, ())
        self._indexes_by_name = {tool.name: index for index, tool in enumerate(tools)}
        self._smallest_first = sorted(range(len(tools)), key=token_counts.__getitem__)
        self._shortened_tools: dict[int, tuple[Tool, int]] = {}
        self._own_indexes = own_indexes
        self._needed_indexes: Sequence[int] = ()
        """The tools that the turn which last changed the selection asked for."""
        self._called_indexes: list[int] = []
        """The tools that were called so far, latest first."""
        self._preferred_indexes: list[int] = []
        """The tools that were matched or called, latest first."""
        self._has_confident_match = False
        """Whether any turn so far clearly asked for a tool. Until then, a weak match can change the selection."""
        self.selected: dict[int, Tool] = {}

    def replay_messages(self, messages: Sequence[Message]) -> None:
        """Update the selection for each question and tool call in `messages`."""
        question_indexes = [index for index, message in enumerate(messages) if _is_question(message)]
        skipped_count = max(0, len(question_indexes) // _REPLAY_STEP_QUESTIONS - 1) * _REPLAY_STEP_QUESTIONS
        if skipped_count:
            self._called_indexes = find_called_tools(messages[: question_indexes[skipped_count]], self._tools)
            messages = [messages[question_indexes[0]], *messages[question_indexes[skipped_count] :]]
        previous_reply = ""
        for message in messages:
            if _is_question(message):
                self._apply_question(_join_text_parts(message), previous_reply)
                previous_reply = ""
            elif message.role == "assistant":
                previous_reply = _join_text_parts(message)
                names = [part.name for part in message.parts if isinstance(part, ToolCall)]
                if called_indexes := [self._indexes_by_name[name] for name in names if name in self._indexes_by_name]:
                    self._called_indexes = list(dict.fromkeys(chain(called_indexes, self._called_indexes)))
                    self._prefer_tools(called_indexes, called_indexes)
                    if self._own_indexes:  # An agent is at work, and "continue" must not change its tools.
                        self._has_confident_match = True
        if not self.selected:
            self._pack_tools()

    def require_tools(self, mandatory_indexes: list[int]) -> None:
        """Select the tools at `mandatory_indexes` unchanged.

        `tool_choice` varies between turns, so it is applied last, and only if the selection does not satisfy it yet.
        """
        if any(self.selected.get(index) is not self._tools[index] for index in mandatory_indexes):
            self._mandatory_indexes = mandatory_indexes
            self._pack_tools()

    def _rank_tools(self, query: str) -> ToolRanking:
        if self._scorer:
            return self._analysis.index.rank_tools(query, self._scorer)
        return self._analysis.rankings[query]

    def _apply_question(self, question: str, previous_reply: str) -> None:
        ranking = self._rank_tools(question)
        if not ranking.confident_matches and self.selected and previous_reply.rstrip().endswith(("?", "？")):
            # "Yes, please" asks for whatever the assistant offered.
            reply_ranking = self._rank_tools(previous_reply)
            if reply_ranking.confident_matches:
                ranking = reply_ranking
        if ranking.confident_matches:
            self._prefer_tools(ranking.confident_matches, ranking.matches)
            self._has_confident_match = True
        elif not self._has_confident_match:
            self._prefer_tools(ranking.matches[:1], ranking.matches)

    def _prefer_tools(self, needed_indexes: Sequence[int], ranked_indexes: Sequence[int]) -> None:
        """Move `needed_indexes` to the front of the preferences, and select again if one of them is missing."""
        if self.selected and all(index in self.selected for index in needed_indexes):
            self._preferred_indexes = list(dict.fromkeys(chain(needed_indexes, self._preferred_indexes)))
            return
        top_indexes = [*ranked_indexes[:1], *needed_indexes, *ranked_indexes[1:_TOP_MATCHES]]
        self._needed_indexes = [*ranked_indexes[:1], *needed_indexes]
        pairs = zip_longest(self._preferred_indexes, ranked_indexes[_TOP_MATCHES:])
        interleaved = (index for pair in pairs for index in pair if index is not None)
        self._preferred_indexes = list(dict.fromkeys(chain(top_indexes, interleaved)))
        max_tokens = self._available_tokens // _MIN_BUDGET_TO_TOOL_RATIO
        self._pack_tools([index for index in top_indexes if self._token_counts[index] <= max_tokens])

    def _pack_tools(self, unshortened_indexes: Sequence[int] = ()) -> None:
        """Select the needed, called, own and preferred tools, in that order, and then as many others as fit."""
        priority_indexes = dict.fromkeys(chain(self._called_indexes, self._own_indexes))
        selected = {index: self._tools[index] for index in self._mandatory_indexes}
        remaining_tokens = self._available_tokens - sum(self._token_counts[index] for index in selected)
        priority_tokens = sum(self._token_counts[index] for index in {*self._needed_indexes, *priority_indexes})
        can_fit_priorities = priority_tokens <= remaining_tokens
        rejected_count = 0
        for index in dict.fromkeys(
            chain(self._needed_indexes, priority_indexes, self._preferred_indexes, self._smallest_first)
        ):
            tokens = self._token_counts[index]
            if index in selected or (tokens > remaining_tokens and rejected_count >= _MAX_REJECTED_TOOLS):
                continue
            tool = self._tools[index]
            is_whole = index in unshortened_indexes or (can_fit_priorities and index in priority_indexes)
            if tokens > remaining_tokens or not is_whole:
                tool, tokens = self._get_shortened_tool(index)
            if tokens <= remaining_tokens:
                selected[index] = tool
                remaining_tokens -= tokens
            else:
                rejected_count += 1
        self.selected = selected

    def _get_shortened_tool(self, index: int) -> tuple[Tool, int]:
        """Return the shortened tool and its token count, or the original if shortening saves no tokens."""
        if index not in self._shortened_tools:
            tool = self._tools[index]
            tokens = self._token_counts[index]
            shortened = shorten_descriptions(tool, self._analysis.boilerplate)
            shortened_tokens = tokens if shortened is tool else self._counter.count_tool(shortened)
            self._shortened_tools[index] = (
                (shortened, shortened_tokens) if shortened_tokens < tokens else (tool, tokens)
            )
        return self._shortened_tools[index]


def _is_question(message: Message) -> bool:
    """Return False for text that a client adds beside a tool result, such as a reminder."""
    return message.role == "user" and not any(type(part) is ToolResult for part in message.parts)


def _join_text_parts(message: Message) -> str:
    return "\n".join([part for part in message.parts if isinstance(part, str)])
