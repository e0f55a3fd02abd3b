"""Chooses the prefixes of a fitted request at which a cache breakpoint pays.

A cache write costs a quarter more than plain input, and a read saves nine tenths. So a prefix is marked only if a later
request is likely to repeat it: the instructions, and a conversation that has a reply or can call tools.
"""

from collections.abc import Sequence

from windowfit.counting import Size
from windowfit.formats.base import ParsedRequest
from windowfit.formats.cache_breakpoints import CachePlan
from windowfit.formats.edits import Edits
from windowfit.formats.json_fields import Json
from windowfit.messages import Message, Prompt, Role

MIN_CACHED_TOKENS = 1024
"""Most models do not cache a shorter prefix. A breakpoint that ends one has no effect and no cost."""


def add_cache_breakpoints(
    request: ParsedRequest, edits: Edits, fields: Json, prompt: Prompt, size: Size, is_live_call: bool
) -> Json:
    """Return `fields` with breakpoints, or `fields` itself. `fields`, `prompt` and `size` are `request` after `edits`.

    Outside a live call, breakpoints only make up for an implicit one that the added text has made useless.
    """
    volatile_index = None
    if edits.messages is not None and edits.first_volatile_index is not None:
        volatile_index = edits.messages.index(edits.first_volatile_index)
    has_implicit_breakpoint = request.has_implicit_breakpoint
    is_enabled = is_live_call or (has_implicit_breakpoint and volatile_index is not None)
    if not is_enabled or size.tokens < MIN_CACHED_TOKENS:
        return fields
    plan = CachePlan(
        includes_instructions=size.sections["tools"] + size.sections["instructions"] >= MIN_CACHED_TOKENS,
        message_counts=_list_repeated_prefixes(prompt, volatile_index, has_implicit_breakpoint),
    )
    if not plan.includes_instructions and not plan.message_counts:
        return fields
    marked_fields = request.add_cache_breakpoints(fields, plan)
    return fields if marked_fields == fields else marked_fields


def _list_repeated_prefixes(prompt: Prompt, volatile_index: int | None, has_implicit_breakpoint: bool) -> list[int]:
    """Return the lengths of the prefix that the previous request cached, and of those that the next one can read.

    The first is needed because a provider looks for an entry only at a breakpoint, or a few blocks before one.
    """
    messages = prompt.messages
    if volatile_index is None:
        previous_length = _find_last_message(messages, "assistant")
        if has_implicit_breakpoint or not (previous_length or prompt.tools):
            return []
        lengths = [previous_length, len(messages)]
    else:
        history = messages[:volatile_index]
        lengths = (
            [_find_last_message(history, "user"), volatile_index] if _find_last_message(history, "assistant") else []
        )
        if messages[-1].role == "tool" and not has_implicit_breakpoint:  # The added text lasts for the tool loop.
            lengths.append(len(messages))
    return [length for length in lengths if length]


def _find_last_message(messages: Sequence[Message], role: Role) -> int:
    """Return the index of the last message of `role`, or 0 if there is none."""
    return next((index for index in reversed(range(len(messages))) if messages[index].role == role), 0)
