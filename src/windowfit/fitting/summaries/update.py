"""Decides whether a summary is reused, extended, rebuilt or discarded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from windowfit.counting import TokenCounter
from windowfit.fitting.limits import Limits
from windowfit.fitting.summaries.prompt import UnusableSummary
from windowfit.fitting.summaries.summary import Summary, hash_messages, iter_message_texts, render_summary_lines
from windowfit.fitting.summaries.writer import SummaryWriter
from windowfit.fitting.text.chunking import split_text
from windowfit.fitting.text.markup import GAP_MARKER, format_labeled_text
from windowfit.flow import Flow
from windowfit.messages import Message

_REBUILD_INTERVAL_VERSIONS = 4
"""A summary of summaries drifts, so every fourth version is written from the messages again."""
_MAX_REQUESTS_PER_FIT = 16
"""A user is waiting for the fit. The next fit continues where this one stopped."""
_MIN_USEFUL_TOKENS = 40
_MIN_CAPACITY_DIVISOR = 3
"""A previous summary must leave the capacity of a request, divided by this, for new messages."""
_BATCH_MARGIN_TOKENS = 2
_CHUNK_MARGIN_TOKENS = 10
# A huge message, such as a data dump, is most informative at its two ends.
_LEADING_CHUNKS = 6
_TRAILING_CHUNKS = 2


@dataclass(frozen=True, slots=True)
class SummaryUpdate:
    """The result of `update_summary`, with the usage of its requests."""

    text: str
    """The lines for the digest, or "" if no summary can be used."""
    value: Any
    """The JSON value to pass to the next fit."""
    note: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal | None = Decimal(0)


def update_summary(
    messages: Sequence[Message],
    previous: Any,
    summarize: Any,
    max_tokens: int,
    counter: TokenCounter,
    max_cost: Decimal | None,
    limits: Limits,
    pending_request: str = "",
) -> Flow[SummaryUpdate]:
    """Return the summary of `messages` in at most `max_tokens`, and spend at most `max_cost` on writing it.

    `previous` is the `Fitted.summary` of the last fit. `pending_request` is the question of a tool loop that the cut
    has passed. That question is not dropped, but it tells the summariser the purpose of the dropped steps.
    """
    summary = Summary.from_json(previous) if previous else None
    value = previous or None
    version = summary.version + 1 if summary else 1
    notes = []
    if summary and summary.message_count > len(messages):
        summary = None  # `value` is kept, because it applies again if the cut returns to where it was.
        notes.append("The summary that was given covers messages that are not cut now, and is not used.")
    elif summary and summary.messages_hash != hash_messages(messages[: summary.message_count]):
        summary = None
        value = None
        notes.append("The summary that was given is discarded, since its messages were edited.")

    writer = None
    if summarize is not None and len(messages) > (summary.message_count if summary else 0):
        writer = SummaryWriter(
            summarize,
            max_tokens=max_tokens,
            counter=counter,
            limits=limits,
            max_cost=max_cost,
            pending_request=pending_request,
        )
        new_summary, failure = yield from _extend_summary(
            messages, summary, version=version, writer=writer, max_tokens=max_tokens, counter=counter
        )
        if new_summary:
            summary = new_summary
            value = new_summary.to_json()
        if failure:
            notes.append(f"{'The summary is unfinished' if new_summary else 'No new summary is used'}: {failure}.")

    all_lines = summary.render_lines() if summary else []
    lines = _take_fitting_lines(all_lines, max_tokens, counter)
    if len(lines) < len(all_lines):
        notes.append("The summary's state is shown in part." if lines else "The summary is too long for its room.")
    if summary and lines and summary.message_count < len(messages):
        notes.append(f"The summary covers {summary.message_count:,} of the {len(messages):,} messages that were cut.")
    elif notes and not lines:
        notes.append("The extracted digest stands in.")
    update = SummaryUpdate("\n".join(lines), value, note=" ".join(notes) or None)
    if writer:
        return replace(update, input_tokens=writer.input_tokens, output_tokens=writer.output_tokens, cost=writer.cost)
    return update


def _take_fitting_lines(lines: list[str], max_tokens: int, counter: TokenCounter) -> list[str]:
    """Return the longest prefix of `lines` that has at most `max_tokens`."""
    while lines and counter.count_upper_bound("\n".join(lines)) > max_tokens:
        lines = lines[:-1]
    return lines


def _extend_summary(
    messages: Sequence[Message],
    previous: Summary | None,
    *,
    version: int,
    writer: SummaryWriter,
    max_tokens: int,
    counter: TokenCounter,
) -> Flow[tuple[Summary | None, str]]:
    """Return a usable summary that covers more than `previous`, or None; and the reason for a failure, or ""."""
    request_capacity = writer.count_available_tokens()
    if min(writer.summary_tokens, request_capacity - writer.summary_tokens) < _MIN_USEFUL_TOKENS:
        return None, "the budget, max_cost or the summariser's window leaves no room for one"

    content = None
    start_index = 0
    previous_count = 0
    # A summary that fails this test was written for a larger budget, and any new one replaces it.
    if (
        previous
        and writer.count_available_tokens(previous.content) >= request_capacity // _MIN_CAPACITY_DIVISOR
        and _take_fitting_lines(previous.render_lines(), max_tokens, counter)
    ):
        previous_count = previous.message_count
        if version % _REBUILD_INTERVAL_VERSIONS != 0 or not _can_rebuild(messages, writer):
            content = previous.content
            start_index = previous.message_count

    usable_content = None
    usable_count = 0
    failure = ""
    request_count = 0
    try:
        while start_index < len(messages) and request_count < _MAX_REQUESTS_PER_FIT:
            batches, start_index = _take_batches(messages, start_index, writer.count_affordable_tokens(content), writer)
            for lines in batches:
                content = yield from writer.write_summary(content, lines)
                request_count += 1
            if content:
                if not _take_fitting_lines(render_summary_lines(content, start_index)[:1], max_tokens, counter):
                    raise UnusableSummary("it was too long for its room")
                usable_content = content
                usable_count = start_index
    except UnusableSummary as error:
        failure = str(error)
    if usable_content is None or usable_count <= previous_count:
        return None, failure
    return Summary(version, usable_count, hash_messages(messages[:usable_count]), usable_content), failure


def _can_rebuild(messages: Sequence[Message], writer: SummaryWriter) -> bool:
    """Return whether a rebuild is certain to cover all `messages`. Extending is better than falling behind."""
    batch_tokens = writer.count_available_tokens() - writer.reserved_tokens
    # Batches end between messages, so each is assumed to be only half full.
    max_total_tokens = batch_tokens * _MAX_REQUESTS_PER_FIT // 2
    total_tokens = 0
    for message in messages:
        total_tokens += _count_lines(_render_message(message), writer.counter)
        if total_tokens > max_total_tokens:
            return False
    return writer.can_afford(total_tokens, request_count=1 + 2 * total_tokens // batch_tokens)


def _render_message(message: Message) -> list[str]:
    return [format_labeled_text(origin, text.strip()) for origin, text in iter_message_texts(message) if text.strip()]


def _count_lines(lines: list[str], counter: TokenCounter) -> int:
    """Return the tokens of `lines`, with one for each line break."""
    return sum(map(counter.count_upper_bound, lines)) + len(lines)


def _take_batches(
    messages: Sequence[Message], start_index: int, max_tokens: int, writer: SummaryWriter
) -> tuple[list[list[str]], int]:
    """Return the lines of each next request, and the index of the first message that they do not cover.

    That is one batch with the messages from `start_index` that fit, or several batches for one oversized message.
    """
    if max_tokens < _MIN_USEFUL_TOKENS:
        raise UnusableSummary("max_cost or the summariser's window leaves too little for it")
    lines: list[str] = []
    end_index = start_index
    remaining_tokens = max_tokens - _BATCH_MARGIN_TOKENS
    while end_index < len(messages):
        message_lines = _render_message(messages[end_index])
        remaining_tokens -= _count_lines(message_lines, writer.counter)
        if remaining_tokens < 0:
            break
        lines += message_lines
        end_index += 1
    if end_index == start_index:
        return [[chunk] for chunk in _split_message(messages[start_index], max_tokens, writer)], start_index + 1
    batches = [lines] if lines else []
    return batches, end_index


def _split_message(message: Message, max_tokens: int, writer: SummaryWriter) -> list[str]:
    text = "\n".join(_render_message(message))
    # The summary in the prompt grows from one chunk to the next.
    max_tokens = min(max_tokens, writer.count_available_tokens() - writer.reserved_tokens)
    chunk_tokens = max(max_tokens - _CHUNK_MARGIN_TOKENS, _MIN_USEFUL_TOKENS)
    spans = list(split_text(text, chunk_tokens, writer.counter.count_upper_bound))
    del spans[_LEADING_CHUNKS:-_TRAILING_CHUNKS]
    return [(GAP_MARKER if span.start else "") + text[span.start : span.stop] for span in spans]
