"""Connects the document selector to the pipeline."""

from collections.abc import Mapping, Sequence

from windowfit.documents import Document, parse_documents
from windowfit.fitting.allocation import Allocation, Demand, SectionBounds
from windowfit.fitting.conversation.turns import Conversation
from windowfit.fitting.sections.base import SEPARATOR_TOKENS, FitContext, SectionPolicy
from windowfit.fitting.sections.documents.selector import DocumentSelector
from windowfit.fitting.selection import Selection, TextBlock
from windowfit.messages import get_texts

_CONTEXT_MESSAGE_COUNT = 2
"""The messages before the question that help to interpret it."""


class DocumentsPolicy(SectionPolicy):
    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        self._documents = parse_documents(context.options.documents)
        self._selector = create_selector(context, self._documents, context.conversation.question)

    def measure_demands(self, available_tokens: int, bounds: Mapping[str, SectionBounds]) -> dict[str, Demand]:
        requested_tokens = self._selector.count_requested_tokens(max(available_tokens, 0)) + SEPARATOR_TOKENS
        return {"documents": Demand(requested_tokens, _add_separator(self._selector.required_tokens))}

    def select_content(self, allocation: Allocation) -> Selection:
        packed = self._selector.pack_documents(allocation.shares["documents"] - SEPARATOR_TOKENS)
        block = TextBlock("documents", "question", packed.text)
        return Selection(_add_separator(packed.tokens), lambda: packed.cuts, [block])

    def count_offered_tokens(self) -> dict[str, int]:
        return {"documents": sum(self.context.counter.count_estimate(document.text) for document in self._documents)}


def create_selector(context: FitContext, documents: Sequence[Document], question: str) -> DocumentSelector:
    return DocumentSelector(
        documents,
        question,
        context.counter,
        context.options.get_scorer("documents"),
        _get_preceding_text(context.conversation),
        keeps_duplicates=context.budget.overflow != "cut",
    )


def _add_separator(token_count: int) -> int:
    return token_count + SEPARATOR_TOKENS if token_count else 0


def _get_preceding_text(conversation: Conversation) -> str:
    stop = conversation.question_index or 0
    start = max(stop - _CONTEXT_MESSAGE_COUNT, conversation.history_start)
    return "\n".join(text for message in conversation.messages[start:stop] for text in get_texts(message))
