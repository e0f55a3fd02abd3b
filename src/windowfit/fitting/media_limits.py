"""Replaces the oldest attachments with markers, to meet the limits on image count, request size and tokens.

The amount to remove is rounded up to a step, and is measured from the start of the conversation. The same attachments
are therefore replaced on many consecutive turns, and the prefix stays cached without any stored state.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from windowfit.budget import Budget
from windowfit.catalog.request_limits import RequestLimits, get_large_image_limit, get_request_limits
from windowfit.counting import TokenCounter
from windowfit.fitting.conversation.turns import Conversation
from windowfit.fitting.cuts import Cut
from windowfit.fitting.error_messages import build_request_limit_error
from windowfit.fitting.targets import Targets
from windowfit.formats.base import ParsedRequest
from windowfit.formats.media_blocks import get_encoded_size
from windowfit.messages import Media, Message, Prompt, ToolResult

_STEPS_PER_LIMIT = 2
"""A step is this fraction of the limit, so one change of the prefix lasts until half the limit is added again."""
_RETAINED_TOKENS_DIVISOR = 4
"""When text is cut too, old images keep less than this fraction of the budget. With none, each new screenshot would
replace the previous one, and no cache entry would ever be read."""
_MARKER_BYTES = 80
"""The largest size of a marker's block."""


class MediaItem(NamedTuple):
    message_index: int
    ordinal: int
    """The index among the attachments of its message."""
    media: Media
    is_in_result: bool

    @property
    def marker(self) -> str:
        return f"[{self.media.kind} omitted]"


@dataclass(frozen=True, slots=True)
class Omission:
    """The attachments that one step of a fit replaces, and why."""

    attachments: Sequence[MediaItem]
    reason: str

    def edit_request(self, request: ParsedRequest) -> ParsedRequest:
        """Return `request` with markers in place of the attachments."""
        markers: dict[int, dict[int, str]] = {}
        for attachment in self.attachments:
            markers.setdefault(attachment.message_index, {})[attachment.ordinal] = attachment.marker
        return request.replace_media(markers)

    def build_cuts(self, before: ParsedRequest, after: ParsedRequest, counter: TokenCounter) -> Iterator[Cut]:
        """Yield one cut for each section. `after` is the result of `apply(before)`."""
        for section, is_in_result in (("history", False), ("tool_results", True)):
            attachments = [attachment for attachment in self.attachments if attachment.is_in_result == is_in_result]
            if not attachments:
                continue
            indexes = sorted({attachment.message_index for attachment in attachments})
            sizes = [
                counter.count_prompt(Prompt(request.api, [request.prompt.messages[index] for index in indexes])).tokens
                for request in (before, after)
            ]
            messages = range(indexes[0], indexes[-1] + 1)
            place = f"{before.format.messages_key}[{messages.start}:{messages.stop}]"
            reason = (
                f"{len(attachments):,} old {'attachment' if len(attachments) == 1 else 'attachments'}, {self.reason}"
            )
            yield Cut(section, place, "replaced", max(sizes), min(sizes), reason, messages)


def list_media(messages: Sequence[Message]) -> list[MediaItem]:
    """Return the attachments in `messages`, including those in tool results, in order."""
    attachments: list[MediaItem] = []
    for index, message in enumerate(messages):
        first_position = len(attachments)
        for part in message.parts:
            if type(part) is ToolResult:
                for item in part.content:
                    if type(item) is Media:
                        attachments.append(MediaItem(index, len(attachments) - first_position, item, True))
            elif type(part) is Media:
                attachments.append(MediaItem(index, len(attachments) - first_position, part, False))
    return attachments


def count_images(attachments: Sequence[MediaItem]) -> int:
    return sum(attachment.media.kind == "image" for attachment in attachments)


def resolve_request_limits(targets: Targets, budget: Budget, attachments: Sequence[MediaItem]) -> RequestLimits:
    """Return the limits that every target has. A setting of `budget` replaces the provider's limit."""
    limits = RequestLimits()
    for target in targets.members:
        model = target.limits.model
        model_budget = budget.for_model(model)
        provider_limits = _get_provider_limits(model, attachments)
        model_limits = RequestLimits(
            model_budget.max_images or provider_limits.max_images,
            model_budget.max_request_bytes or provider_limits.max_request_bytes,
        )
        limits = limits.intersect(model_limits)
    return limits


def _get_provider_limits(model: str | None, attachments: Sequence[MediaItem]) -> RequestLimits:
    """Return those limits of the provider that a request with `attachments` can exceed."""
    if not attachments:
        return RequestLimits()
    limits = get_request_limits(model)
    if count_images(attachments) <= (limits.max_images or 0):
        limits = limits._replace(max_images=None)
    # Text that fits a window takes less than half of any provider's limit, so the body need not be measured.
    if 2 * sum(get_encoded_size(item.media.data) for item in attachments) <= (limits.max_request_bytes or 0):
        limits = limits._replace(max_request_bytes=None)
    large_image_limit = get_large_image_limit(model)
    if large_image_limit and count_images(attachments) > large_image_limit.max_images:
        from windowfit.counting.media_metadata import read_image_dimensions

        images = (item.media.data for item in attachments if item.media.kind == "image" and item.media.data)
        all_dimensions = filter(None, map(read_image_dimensions, images))
        if any(max(dimensions) > large_image_limit.max_side_pixels for dimensions in all_dimensions):
            return limits.intersect(RequestLimits(max_images=large_image_limit.max_images))
    return limits


def check_request_limits(request: ParsedRequest, limits: RequestLimits, budget: Budget) -> None:
    """Raise `DoesNotFit` if `request` exceeds `limits`."""
    image_count = count_images(list_media(request.prompt.messages))
    if limits.max_images and image_count > limits.max_images:
        raise build_request_limit_error("max_images", image_count, limits.max_images, budget)
    if limits.max_request_bytes and (body_bytes := request.measure_bytes()) > limits.max_request_bytes:
        raise build_request_limit_error("max_request_bytes", body_bytes, limits.max_request_bytes, budget)


def select_for_limits(
    request: ParsedRequest, conversation: Conversation, limits: RequestLimits, is_stepped: bool
) -> Omission | None:
    """Return the attachments to replace so that `request` meets `limits`, or None if there are none."""
    attachments = list_media(request.prompt.messages)
    candidates = _find_candidates(attachments[:-1], conversation)
    # The first user message states the task, so its attachments are the last to be replaced.
    candidates.sort(key=lambda attachment: attachment.message_index == conversation.first_user_index)
    selected: list[MediaItem] = []
    reasons = []
    if limits.max_images and (excess := count_images(attachments) - limits.max_images) > 0:
        images = [attachment for attachment in candidates if attachment.media.kind == "image"]
        selected = images[: _round_up(excess, limits.max_images) if is_stepped else excess]
        reasons.append(f"{limits.max_images:,} images")
    if limits.max_request_bytes and candidates and (excess := request.measure_bytes() - limits.max_request_bytes) > 0:
        inline_attachments = [attachment for attachment in candidates if _get_saved_bytes(attachment) > 0]
        sizes = list(map(_get_saved_bytes, inline_attachments))
        amount = _round_up(excess, limits.max_request_bytes) if is_stepped else excess
        selected += inline_attachments[: _count_leading(sizes, amount)]
        reasons.append(f"{limits.max_request_bytes:,} bytes")
    unique = {(attachment.message_index, attachment.ordinal): attachment for attachment in selected}
    return Omission(list(unique.values()), f"over the limit of {' and '.join(reasons)}") if unique else None


def select_for_tokens(
    request: ParsedRequest, conversation: Conversation, targets: Targets, is_stepped: bool
) -> Omission | None:
    """Return the old images to replace before any text is cut, or None if there are none.

    The images of the first user message, and of the newest turn that has any, are left to the history policy.
    """
    prompt = request.prompt
    images = [attachment for attachment in list_media(prompt.messages) if attachment.media.kind == "image"]
    if not images:
        return None
    newest_turn_start = conversation.starts[conversation.find_turn(images[-1].message_index)]
    candidates = []
    sizes = []
    for image in _find_candidates(images, conversation):
        if image.message_index < newest_turn_start and image.message_index != conversation.first_user_index:
            saved_tokens = _count_saved_tokens(image, prompt, targets.counter)
            if saved_tokens > 0:
                candidates.append(image)
                sizes.append(saved_tokens)
    if not candidates:
        return None
    _, amount = targets.count_excess(prompt)
    if is_stepped:
        step = max(targets.limits.input // _RETAINED_TOKENS_DIVISOR, 1)
        amount = min(_round_up(amount, targets.limits.input), sum(sizes) // step * step)
    selected = candidates[: _count_leading(sizes, amount)]
    return Omission(selected, "removed before any text") if selected else None


def _find_candidates(attachments: Sequence[MediaItem], conversation: Conversation) -> list[MediaItem]:
    """Return those of `attachments` that may be replaced. The model's own can be signed, and are never edited."""
    return [
        attachment
        for attachment in attachments
        if attachment.message_index != conversation.question_index
        and attachment.message_index not in conversation.protected_indexes
        and conversation.messages[attachment.message_index].role in ("user", "tool")
    ]


def _get_saved_bytes(attachment: MediaItem) -> int:
    return get_encoded_size(attachment.media.data) - _MARKER_BYTES


def _count_saved_tokens(attachment: MediaItem, prompt: Prompt, counter: TokenCounter) -> int:
    before, after = (
        counter.count_prompt(Prompt(prompt.api, [Message("user", (part,))], media_detail=prompt.media_detail)).upper
        for part in (attachment.media, attachment.marker)
    )
    return before - after


def _round_up(excess: int, limit: int) -> int:
    """Return `excess` rounded up to a whole number of steps of `limit`."""
    step = max(limit // _STEPS_PER_LIMIT, 1)
    return ceil(excess / step) * step


def _count_leading(sizes: Sequence[int], amount: int) -> int:
    """Return the length of the shortest prefix of `sizes` whose sum reaches `amount`, or else of all `sizes`."""
    total = 0
    for count, size in enumerate(sizes):
        if total >= amount:
            return count
        total += size
    return len(sizes)
