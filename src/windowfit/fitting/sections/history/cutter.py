"""Chooses where the history is cut.

The cut moves in steps, between points that are measured from the start of the conversation (`cut_points.py`). The same
prefix is therefore sent turn after turn, and stays in the provider's cache, with no stored state. The turns
before the cut are shrunk in place if that is enough, and are otherwise replaced by a digest.
"""

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from windowfit.fitting.conversation.arguments import call_shapes
from windowfit.fitting.conversation.index import get_byte_size
from windowfit.fitting.conversation.turns import BYTES_PER_TOKEN, Conversation
from windowfit.fitting.sections.history import compaction, retention
from windowfit.fitting.sections.history.budget import HistoryBudget, HistorySelection
from windowfit.fitting.sections.history.cut_points import ReplaySizes, iter_grid_cuts, replay_cuts
from windowfit.fitting.sections.history.digest.build import (
    DigestSettings,
    build_digest,
    estimate_min_digest_tokens,
    get_usual_digest_tokens,
)
from windowfit.fitting.sections.history.turn_sizes import (
    JUNCTION_TOKENS,
    MAX_STEP_TURN_SHARE,
    SHORTENED_TURN_SHARE,
    TurnSizes,
    count_results,
)
from windowfit.messages import ToolCall

# Shares of the stable budget. A longer step costs less, and leaves more of the budget unused.
_STEP_SHARE = 0.42
_UNCACHED_STEP_SHARE = 0.02
_DIGEST_SHARE = 0.5
_SMALL_DIGEST_SHARE = 0.7
_UNCACHED_CHAT_DIGEST_SHARE = 0.08
_COMPACTION_SHARE = 0.4
_SUMMARY_SHARE = 0.2
_RECALL_SHARE = 0.22
_UNCACHED_CHAT_RECALL_SHARE = 0.85
_MAX_RETAINED_SHARE = 0.35

_MAX_SUMMARY_TOKENS = 2000
_MAX_RECALL_TOKENS = 8000
_SMALL_DIGEST_TOKENS = 1500
_STEP_HALVINGS = 3
_SAMPLED_CALLS = 40
_MIN_BYTES_PER_TOKEN = 3.4
"""Low for code, so that a replayed cut usually comes before the turns really exceed the budget."""
_PROSE_BYTES_PER_TOKEN = 4.6
"""High for code, so that a replayed cut usually keeps all of the latest turns."""
_DIGEST_REDUCTIONS = (1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0)


class _Reserves(NamedTuple):
    digest_tokens: int
    summary_tokens: int
    recall_tokens: int


def select_history(conversation: Conversation, budget: HistoryBudget) -> HistorySelection:
    """Return the most of `conversation` that fits `budget`, or else the least that may be sent."""
    return _Cutter(conversation, budget).select_history()


def _works_on_files(conversation: Conversation) -> bool:
    """Judge by the first calls only, so that the answer stays the same as the conversation grows."""
    parts = (part for message in conversation.messages for part in message.parts)
    calls = (part for part in parts if type(part) is ToolCall)
    return any(call_shapes[call.arguments].paths for call in islice(calls, _SAMPLED_CALLS))


class _Cutter:
    def __init__(self, conversation: Conversation, budget: HistoryBudget) -> None:
        self._conversation = conversation
        self._budget = budget
        self._stable_budget = min(budget.stable_budget, budget.max_history_tokens or budget.stable_budget)
        self._sizes = TurnSizes(conversation, budget)

    def select_history(self) -> HistorySelection:
        conversation, budget = self._conversation, self._budget
        uncut = HistorySelection(conversation, 0, {}, budget.uncut_tokens)
        if self._is_within_budget(uncut):
            return uncut
        self._sizes.limit_results()
        self._sizes.keep_newest_turn(self._count_essential_digest)
        reserves = self._get_reserves()
        return self._select_replayed(reserves) or self._select_on_grid(reserves) or self._select_tightly(reserves)

    def _select_replayed(self, reserves: _Reserves) -> HistorySelection | None:
        if not self._replayed_cuts:
            return None
        cut_turn = max(turn for turn in self._replayed_cuts if turn <= self._sizes.latest_turn)
        return self._search_cuts([cut_turn], reserves)

    def _select_on_grid(self, reserves: _Reserves) -> HistorySelection | None:
        """Search a grid of cuts, and then grids with half the step. Each grid contains the points of the one before."""
        conversation, uses_cache = self._conversation, self._budget.uses_cache
        step_tokens = self._stable_budget * (_STEP_SHARE if uses_cache else _UNCACHED_STEP_SHARE)
        finest_step_bytes = max(int(step_tokens * BYTES_PER_TOKEN / 2**_STEP_HALVINGS), 1)
        selection = None
        for halvings_left in reversed(range(_STEP_HALVINGS + 1)):
            step_bytes = finest_step_bytes * 2**halvings_left
            cut_turns = iter_grid_cuts(conversation, step_bytes, self._sizes.latest_turn)
            selection = self._search_cuts(cut_turns, reserves) or selection
            if selection and not (uses_cache and self._is_step_too_long(selection, step_bytes)):
                break
        return selection

    def _is_step_too_long(self, selection: HistorySelection, step_bytes: int) -> bool:
        """Return True if the grid's previous cut overflowed before the latest turns had passed this one.

        The requests in between were cut on a finer grid, and that cut is cached, so it stays for as long as it fits.
        """
        cut_turn, sizes = selection.cut_turn, self._sizes
        if not selection.digest:
            return False
        previous_turn = next(
            turn for turn in iter_grid_cuts(self._conversation, step_bytes, cut_turn) if turn < cut_turn
        )
        if not previous_turn:
            return False
        step_tokens = sizes.count_tail(previous_turn) - sizes.count_tail(cut_turn - 1)
        reserved_tokens = selection.digest.token_count + selection.summary_tokens + selection.recall_tokens
        return step_tokens + self._budget.latest_tokens + reserved_tokens > self._stable_budget

    @cached_property
    def _replayed_cuts(self) -> dict[int, int]:
        """The deep cuts of an agent run. A chat uses the grid, whose unused tokens go to recall."""
        conversation, budget, stable_budget = self._conversation, self._budget, self._stable_budget
        if not (budget.uses_cache and conversation.is_agent_run):
            return {}
        sizes = ReplaySizes(
            capacity=int(_MIN_BYTES_PER_TOKEN * stable_budget),
            digest=int(BYTES_PER_TOKEN * get_usual_digest_tokens(stable_budget, _works_on_files(conversation))),
            latest=int(_PROSE_BYTES_PER_TOKEN * budget.latest_tokens),
            max_turn=int(BYTES_PER_TOKEN * MAX_STEP_TURN_SHARE * stable_budget),
            shortened_turn=int(_MIN_BYTES_PER_TOKEN * SHORTENED_TURN_SHARE * stable_budget),
        )
        return replay_cuts(conversation, sizes)

    def _count_essential_digest(self) -> int:
        conversation = self._conversation
        settings = self._get_digest_settings(
            conversation, self._sizes.last_cut, int(_DIGEST_SHARE * self._stable_budget)
        )
        transcript = conversation.get_dropped_transcript(self._sizes.last_cut)
        return build_digest(transcript, settings._replace(is_essential_only=True)).token_count

    def _is_within_budget(self, selection: HistorySelection) -> bool:
        conversation, budget = selection.conversation, self._budget
        token_count = selection.token_count + selection.recall_tokens
        if token_count > budget.max_tokens:
            return False
        if budget.max_history_tokens is None and budget.max_result_tokens is None:
            return True
        result_tokens = count_results(conversation, selection.cut_turn, selection.replacements)
        if budget.max_result_tokens is not None and result_tokens > budget.max_result_tokens:
            return False
        other_turns = {conversation.question_turn, *map(conversation.find_turn, conversation.instruction_indexes)}
        other_tokens = sum(map(self._sizes.count_turn, other_turns - {conversation.turn_count}))
        return (
            budget.max_history_tokens is None or token_count - result_tokens - other_tokens <= budget.max_history_tokens
        )

    def _get_reserves(self) -> _Reserves:
        conversation, budget, stable_budget = self._conversation, self._budget, self._stable_budget
        summary_tokens = min(int(stable_budget * _SUMMARY_SHARE), _MAX_SUMMARY_TOKENS) if budget.has_summary else 0
        is_agent_run = conversation.is_agent_run
        if budget.uses_cache or conversation.newest_step is not None or is_agent_run:
            digest_tokens = int(
                max(_DIGEST_SHARE * stable_budget, min(_SMALL_DIGEST_SHARE * stable_budget, _SMALL_DIGEST_TOKENS))
            )
            recall_share = 0 if is_agent_run else _RECALL_SHARE
            recall_tokens = min(int(stable_budget * recall_share), _MAX_RECALL_TOKENS)
        else:  # With no prefix to keep, text that is chosen for the question is worth more than a digest.
            digest_tokens = int(stable_budget * _UNCACHED_CHAT_DIGEST_SHARE)
            free_tokens = (
                budget.max_tokens - self._sizes.count_sent(self._sizes.latest_turn) - digest_tokens - summary_tokens
            )
            recall_tokens = max(min(int(stable_budget * _UNCACHED_CHAT_RECALL_SHARE), free_tokens), 0)
        if budget.recall_tokens is not None:
            recall_tokens = budget.recall_tokens
        if not conversation.question or conversation.question_turn <= conversation.history_start:
            recall_tokens = 0  # Nothing precedes the question.
        return _Reserves(digest_tokens - summary_tokens // 2, summary_tokens, recall_tokens)

    def _search_cuts(self, candidates: Iterable[int], reserves: _Reserves) -> HistorySelection | None:
        """Return the earliest of `candidates`, which are in descending order, that fits."""
        max_tokens = self._budget.max_tokens - reserves.recall_tokens
        cut_turns = []
        for cut_turn in candidates:
            if self._sizes.count_sent(cut_turn) > max_tokens:
                break
            cut_turns.append(cut_turn)
        digest_tokens = 0  # A later cut drops more, so its digest is hardly ever much smaller.
        for cut_turn in reversed(cut_turns):
            if selection := self._try_compaction(cut_turn, reserves):
                return selection
            if self._budget.uses_cache:  # The estimate must not depend on which other cuts were tried.
                transcript = self._conversation.get_dropped_transcript(cut_turn)
                digest_tokens = estimate_min_digest_tokens(transcript, self._stable_budget)
            if self._sizes.count_sent(cut_turn) + digest_tokens > max_tokens:
                continue
            selection = self._build_selection(cut_turn, reserves)
            if self._is_within_budget(selection):
                return selection
            digest_tokens = selection.token_count - self._sizes.count_sent(cut_turn)
        return None

    def _try_compaction(self, cut_turn: int, reserves: _Reserves) -> HistorySelection | None:
        """Return every turn, with those before `cut_turn` shrunk in place, if that is possible and fits."""
        conversation, budget = self._conversation, self._budget
        if not (budget.cuts_results_first and conversation.result_sizes and cut_turn):
            return None
        max_tokens = int(_COMPACTION_SHARE * self._stable_budget)
        shortened = compaction.remove_waste(conversation, cut_turn)
        if shortened is None:
            shortened = compaction.shorten_old_results(conversation, cut_turn, max_tokens)
        if shortened is None:
            return None
        replacements = shortened | {
            index: shortened.get(index, {}) | texts
            for index, texts in self._sizes.replacements.items()
            if budget.max_result_tokens is not None or conversation.is_sent(index, cut_turn)
        }
        saved_bytes = sum(
            get_byte_size(old) - len(new) for texts in replacements.values() for old, new in texts.items()
        )
        if conversation.offsets[-1] - saved_bytes > 2 * BYTES_PER_TOKEN * budget.max_tokens:
            return None
        token_count = conversation.count_turns(0, conversation.turn_count, replacements)
        selection = HistorySelection(conversation, 0, replacements, token_count, recall_tokens=reserves.recall_tokens)
        has_enough_results = (
            not budget.min_result_tokens or count_results(conversation, 0, replacements) >= budget.min_result_tokens
        )
        return selection if has_enough_results and self._is_within_budget(selection) else None

    def _select_tightly(self, reserves: _Reserves) -> HistorySelection:
        """No stable cut fits, so the latest turns take the space of recall, the summary and the digest's last tiers."""
        cut_turn = self._sizes.latest_turn
        while True:
            for factor in _DIGEST_REDUCTIONS:
                summary_tokens = reserves.summary_tokens if factor > 0.5 else 0
                digest_tokens = int(reserves.digest_tokens * factor)
                if self._sizes.count_sent(cut_turn) + digest_tokens // 4 + summary_tokens <= self._budget.max_tokens:
                    selection = self._build_selection(cut_turn, _Reserves(digest_tokens, summary_tokens, 0), factor > 0)
                    if self._is_within_budget(selection):
                        return selection
            if cut_turn >= self._sizes.last_cut:
                return self._build_selection(self._sizes.last_cut, _Reserves(0, 0, 0), can_retain=False)
            cut_turn = (cut_turn + self._sizes.last_cut + 1) // 2

    def _build_selection(self, cut_turn: int, reserves: _Reserves, can_retain: bool = True) -> HistorySelection:
        """Return the selection that cuts at `cut_turn`. It may be too large."""
        retained_turns = retention.find_late_calls(self._conversation, cut_turn)
        if can_retain:
            retained_turns |= self._find_useful_turns(cut_turn)
        conversation = self._conversation.pin_turns(retained_turns)
        if bisect_left(conversation.pinned_turns, cut_turn) == cut_turn:  # All turns before the cut are pinned.
            recall_tokens = reserves.recall_tokens if self._sizes.replacements else 0
            token_count = self._sizes.count_tail(0)
            return HistorySelection(
                self._conversation, 0, self._sizes.replacements, token_count, recall_tokens=recall_tokens
            )
        settings = self._get_digest_settings(conversation, cut_turn, reserves.digest_tokens)
        digest = build_digest(conversation.get_dropped_transcript(cut_turn), settings)
        token_count = self._sizes.count_sent(cut_turn) + digest.token_count + reserves.summary_tokens
        token_count += sum(self._sizes.count_turn(turn) + JUNCTION_TOKENS for turn in retained_turns)
        return HistorySelection(
            conversation,
            cut_turn,
            self._sizes.replacements,
            token_count,
            digest,
            settings.request_index,
            reserves.summary_tokens,
            reserves.recall_tokens,
        )

    @cached_property
    def _referenced_reads(self) -> dict[int, int]:
        if not self._conversation.result_sizes:
            return {}
        return retention.find_referenced_reads(self._conversation, self._sizes.latest_turn)

    def _find_useful_turns(self, cut_turn: int) -> set[int]:
        """Return the request whose tool loop the cut falls in, and the reads that a later result refers to."""
        conversation = self._conversation
        candidates = [read_turn for turn, read_turn in self._referenced_reads.items() if turn >= cut_turn]
        request_index = conversation.find_interrupted_request(cut_turn)
        if request_index is not None:
            candidates.insert(0, conversation.find_turn(request_index))
        turns = set()
        available_tokens = _MAX_RETAINED_SHARE * self._stable_budget
        for turn in dict.fromkeys(candidates):
            if (
                turn < cut_turn
                and not conversation.is_pinned(turn)
                and self._sizes.is_turn_within(turn, available_tokens)
            ):
                turns.add(turn)
                available_tokens -= self._sizes.count_turn(turn)
        return turns

    def _get_digest_settings(self, conversation: Conversation, cut_turn: int, max_tokens: int) -> DigestSettings:
        request_index = conversation.find_interrupted_request(cut_turn)
        if request_index is not None and not conversation.is_sent(request_index, cut_turn):
            request_index = None
        stop_turn = self._replayed_cuts.get(cut_turn) or 0
        following = range(conversation.starts[cut_turn], conversation.starts[stop_turn])
        opening_index = conversation.first_user_index
        return DigestSettings(
            max_tokens=max_tokens,
            stable_budget=self._stable_budget,
            counter=conversation.counter,
            has_opening=opening_index is not None and not conversation.is_sent(opening_index, cut_turn),
            request_index=request_index,
            needs_last_reply=conversation.newest_step is None
            and self._sizes.reply_turn is not None
            and cut_turn > self._sizes.reply_turn,
            has_references=conversation.has_references,
            following=conversation.get_transcript([following]) if following else None,
            read_only_tools=self._budget.read_only_tools,
            writing_tools=self._budget.writing_tools,
        )
