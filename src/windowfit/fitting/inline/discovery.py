"""Chooses the regions that a fit treats as documents, and advises on text that could be marked as one."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from windowfit.budget import ATTACHMENTS, Budget
from windowfit.fitting.conversation.turns import Conversation
from windowfit.formats.base import ParsedRequest
from windowfit.messages import Opaque, get_texts

if TYPE_CHECKING:
    from windowfit.fitting.inline.regions import Region

_MAX_PINNED_CHARACTERS = 4000
"""An earlier message with more text than this outside its regions is left to the history, which can shorten it."""
_MIN_ADVISED_SHARE = 0.4
"""An error names a tag that encloses at least this share of the protected text."""


def find_regions(request: ParsedRequest, conversation: Conversation, budget: Budget) -> list[Region]:
    """Return the regions of the protected messages, and of the latest user message that has any.

    The regions of older messages were retrieved for older questions, and are cut with their turns.
    """
    markers = budget.inline_documents
    messages = conversation.messages
    user_indexes = [
        index
        for index in (range(len(messages)) if markers else conversation.block_indexes)
        if messages[index].role == "user" and (markers or Opaque in map(type, messages[index].parts))
    ]
    if not markers and not user_indexes:
        return []
    from windowfit.fitting.inline.regions import find_instruction_regions, find_message_regions

    regions = find_instruction_regions(request, markers)
    for index in sorted(conversation.protected_indexes):
        regions += find_message_regions(request, index, markers, is_pinned=True)
    for index in reversed(user_indexes):
        if index in conversation.protected_indexes:
            continue
        if found := find_message_regions(request, index, markers, is_pinned=False):
            if index == conversation.question_index or _can_pin(request, index, found):
                regions += found
            break
    return regions


def suggest_marker(request: ParsedRequest, budget: Budget) -> str:
    """Return advice that names the tag or the attachments which fill the protected messages, or ""."""
    from windowfit.fitting.inline.files import extract_attachment_text
    from windowfit.fitting.inline.markers import measure_tags

    messages = request.prompt.messages
    question_indexes = [index for index, message in enumerate(messages) if message.role == "user"][-1:]
    texts = [*request.prompt.instructions]
    for index, message in enumerate(messages):
        if message.role == "system" or index in question_indexes:
            texts += get_texts(message)
    sizes: Counter[str] = Counter()
    for text in texts:
        sizes.update(measure_tags(text))
    attachment_size = sum(
        len(extract_attachment_text(attachment))
        for index in question_indexes
        for attachment in request.get_attachments(index).values()
        if not attachment.is_search_result
    )
    sizes[ATTACHMENTS] = attachment_size
    [(name, size)] = sizes.most_common(1)
    is_marked = name.lower() in [marker.lower() for marker in budget.inline_documents if isinstance(marker, str)]
    if is_marked or size <= _MIN_ADVISED_SHARE * (sum(map(len, texts)) + attachment_size):
        return ""
    subject = "the attachments hold" if name == ATTACHMENTS else f"<{name}> holds"
    return f'If {subject} reference material, add "{name}" to `inline_documents`'


def _can_pin(request: ParsedRequest, index: int, regions: Sequence[Region]) -> bool:
    """Return whether the message at `index` is a short text once `regions` are emptied."""
    from windowfit.fitting.inline.regions import build_region_edits

    edits = build_region_edits({region: {} for region in regions})
    edits.messages = [index]
    [message] = request.with_edits(edits).prompt.messages
    sizes = [
        len(part.text if isinstance(part, Opaque) else part) for part in message.parts if isinstance(part, str | Opaque)
    ]
    return len(sizes) == len(message.parts) and sum(sizes) <= _MAX_PINNED_CHARACTERS
