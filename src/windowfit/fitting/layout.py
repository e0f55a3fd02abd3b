"""Turns the selections into edits of the request.

    tools | instructions | examples | digest | recent turns | lore, recall, documents, facts | question | its tool loop

Everything before the lore keeps its bytes from turn to turn. No edit makes two user turns adjacent, adds a system
message, or adds a user message after the question, which would become the question.
"""

from collections.abc import Sequence
from itertools import pairwise

from windowfit.fitting.conversation.turns import Conversation
from windowfit.fitting.sections.base import FitContext
from windowfit.fitting.sections.history.digest.build import MARKER
from windowfit.fitting.selection import AddedText, ExchangeBlock, Selection, TextBlock
from windowfit.formats.edits import PARAGRAPH_SEPARATOR, Edits, NewMessage
from windowfit.messages import Role
from windowfit.section_specs import SECTION_ORDER

_ASSISTANT_PLACEHOLDER = NewMessage("assistant", "[…]")
_USER_PLACEHOLDER = NewMessage("user", MARKER)
_OPENING_PLACEHOLDER = NewMessage("user", "[The conversation starts here.]")

type _Entry = int | NewMessage
"""The index of a message of the request, or a message to insert."""


def build_edits(context: FitContext, selections: Sequence[Selection]) -> tuple[Edits, list[AddedText]]:
    """Return the edits that carry out `selections`, and an account of the texts that they add."""
    edits = Edits()
    for selection in selections:
        edits.text_replacements |= {index: dict(texts) for index, texts in selection.replacements.items()}
        if selection.tools is not None:
            edits.tools = selection.tools
    for selection in selections:
        if selection.region_edits:
            edits.add_text_edits(selection.region_edits)
    cut_turn = max(selection.cut_turn for selection in selections)
    conversation = context.conversation.pin_turns(
        {turn for selection in selections for turn in selection.retained_turns}
    )
    layout = _Layout(conversation, cut_turn, context.request.format.requires_system_between_turns, edits)
    blocks = [block for selection in selections for block in selection.blocks]
    added_texts = []
    for block in sorted(blocks, key=lambda block: SECTION_ORDER.index(block.section)):
        if isinstance(block, ExchangeBlock):
            layout.insert_exchanges(block.pairs)
            added_texts.append(AddedText(block.section, "history", block.token_count))
        elif block.text:
            host_section = layout.insert_text(block)
            added_texts.append(AddedText(block.section, host_section, context.counter.count_estimate(block.text)))
        elif block.position == "outlet":  # An empty outlet still loses its placeholder.
            layout.insert_text(block)
    if cut_turn or edits.has_text_edits or added_texts:
        layout.write_messages()
    return edits, [*added_texts, *(added for selection in selections for added in selection.added_texts)]


class _Layout:
    """The message list under construction. A method that inserts a text returns the section that now holds it."""

    def __init__(self, conversation: Conversation, cut_turn: int, system_between_turns: bool, edits: Edits) -> None:
        """With `system_between_turns`, a system message must follow a user turn and precede an assistant turn."""
        self._conversation = conversation
        self._cut_index = conversation.starts[cut_turn]
        self._system_between_turns = system_between_turns
        self._edits = edits
        self._head: list[_Entry] = [
            index
            for turn in conversation.pinned_turns
            if turn < cut_turn
            for index in conversation.get_message_range(turn)
        ]
        self._tail: list[_Entry] = list(range(self._cut_index, len(conversation.messages)))

    def insert_exchanges(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Insert `pairs` after the instructions and after whatever else the provider needs first."""
        if not pairs:
            return
        conversation = self._conversation
        index = conversation.history_start
        while index < len(conversation.messages) and conversation.messages[index].role != "user":
            turn = conversation.find_turn(index)
            if not conversation.is_pinned(turn):
                break
            index = conversation.starts[turn + 1]
        index = min(index, conversation.starts[conversation.question_turn])
        while self._tail and isinstance(self._tail[0], int) and self._tail[0] < index:
            self._head.append(self._tail.pop(0))
        position = sum(isinstance(entry, int) and entry < index for entry in self._head)
        self._head[position:position] = [
            message
            for user_text, assistant_text in pairs
            for message in (NewMessage("user", user_text), NewMessage("assistant", assistant_text))
        ]

    def insert_text(self, block: TextBlock) -> str:
        edits = self._edits
        before_instructions, after_instructions = edits.instructions
        match block.position:
            case "history_start":
                return self._insert_at_cut(block.text)
            case "before_message":
                return self._attach_text(edits.text_before, block.message_index, block.text)
            case "after_message":
                return self._attach_text(edits.text_after, block.message_index, block.text)
            case "depth":
                return self._insert_at_depth(block.depth, block.text)
            case "question":
                return self._insert_at_question(block.text, edits.text_before)
            case "before_instructions":
                edits.instructions = self._join_paragraphs(before_instructions, block.text), after_instructions
            case "after_instructions":
                edits.instructions = before_instructions, self._join_paragraphs(after_instructions, block.text)
            case "outlet":
                edits.outlets = {**edits.outlets, block.placeholder: block.text}
        return "instructions"

    def write_messages(self) -> None:
        """Store the final message list in the edits."""
        edits = self._edits
        junction = next((i + 1 for i, entry in enumerate(self._tail) if self._get_role(entry) != "system"), 0)
        edits.messages = [*self._insert_placeholders([*self._head, *self._tail[:junction]]), *self._tail[junction:]]
        for index in edits.text_before.keys() | edits.text_after.keys():
            match self._conversation.messages[index].parts:
                case (str(text),):  # This caches the count of the joined text, from the counts of its parts.
                    self._join_paragraphs(edits.text_before.get(index), text, edits.text_after.get(index))

    def _insert_at_cut(self, text: str) -> str:
        """The text opens the first turn after the cut. Once the cut has passed the question, it closes the question."""
        messages, question_index = self._conversation.messages, self._conversation.question_index
        if question_index is not None and question_index < self._cut_index:
            return self._attach_text(self._edits.text_after, question_index, text)
        first_index = next((i for i in range(self._cut_index, len(messages)) if messages[i].role != "system"), None)
        if first_index is not None and messages[first_index].role == "user":
            return self._attach_text(self._edits.text_before, first_index, text)
        self._head.append(NewMessage("user", text))
        return "history"

    def _insert_at_depth(self, depth: int, text: str) -> str:
        """The text opens the first user message among the last `depth` messages, or else follows the question."""
        messages = self._conversation.messages
        for index in range(max(len(messages) - depth, self._cut_index), len(messages)):
            if messages[index].role == "user":
                self._mark_variable(index)
                return self._attach_text(self._edits.text_before, index, text)
        return self._insert_at_question(text, self._edits.text_after)

    def _insert_at_question(self, text: str, attachments: dict[int, str]) -> str:
        """With no question, the text is a message of its own, ahead of any prefill or trailing system message."""
        conversation = self._conversation
        if conversation.question_index is not None:
            self._mark_variable(conversation.question_index)
            return self._attach_text(attachments, conversation.question_index, text)
        position = len(self._tail)
        while position and self._is_trailing(self._tail[position - 1]):
            position -= 1
        previous = self._tail[position - 1] if position else None
        if isinstance(previous, NewMessage):
            self._tail[position - 1] = NewMessage("user", previous.text + PARAGRAPH_SEPARATOR + text)
        else:
            self._tail.insert(position, NewMessage("user", text))
        return "question"

    def _is_trailing(self, entry: _Entry) -> bool:
        conversation = self._conversation
        return (
            isinstance(entry, int)
            and entry >= conversation.history_start
            and entry in conversation.protected_indexes
            and self._get_role(entry) in ("assistant", "system")
        )

    def _insert_placeholders(self, entries: list[_Entry]) -> list[_Entry]:
        """Return `entries` with a placeholder between any two that a provider would reject side by side."""
        result: list[_Entry] = []
        previous_role: Role | None = None
        follows_gap = False
        is_past_question = False
        for previous, entry in pairwise([-1, *entries]):
            role = self._get_role(entry)
            follows_gap = follows_gap or not (isinstance(previous, int) and entry == previous + 1)
            if role != "system" or (self._system_between_turns and follows_gap):
                if follows_gap:
                    result += self._get_placeholders(previous_role, role, is_past_question)
                previous_role = role
                follows_gap = False
            elif self._system_between_turns and previous_role:
                previous_role = role
            result.append(entry)
            is_past_question = is_past_question or entry == self._conversation.question_index
        return result

    def _get_placeholders(self, previous_role: Role | None, role: Role, is_past_question: bool) -> list[NewMessage]:
        if role == "user" and previous_role in ("user", "tool", "system"):
            return [_ASSISTANT_PLACEHOLDER]
        if role in ("assistant", "system") and previous_role in (None, "assistant") and not is_past_question:
            return [_USER_PLACEHOLDER if self._cut_index else _OPENING_PLACEHOLDER]
        return []

    def _get_role(self, entry: _Entry) -> Role:
        return self._conversation.messages[entry].role if isinstance(entry, int) else entry.role

    def _mark_variable(self, index: int) -> None:
        """Record that the message at `index` will differ on the next turn."""
        edits = self._edits
        edits.first_volatile_index = (
            index if edits.first_volatile_index is None else min(index, edits.first_volatile_index)
        )

    def _attach_text(self, attachments: dict[int, str], index: int, text: str) -> str:
        attachments[index] = self._join_paragraphs(attachments.get(index), text)
        return "question" if index == self._conversation.question_index else "history"

    def _join_paragraphs(self, *texts: str | None) -> str:
        """Join through the counter, so that text which it has counted is not tokenised again."""
        lines = [line for text in texts if text for line in (text, "")]
        return self._conversation.counter.join_lines(lines[:-1])
