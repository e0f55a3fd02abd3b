"""Shortens the documents that are code, data or markup by their own structure. Sentences would misrepresent them."""

from collections.abc import Callable
from dataclasses import replace

from windowfit.counting import TokenCounter
from windowfit.documents import Document
from windowfit.fitting.sections.documents.collection import DocumentCollection
from windowfit.fitting.text.markup import escape_markup

_MIN_EXCERPT_TOKENS = 40
_CHARACTERS_PER_TOKEN = 3
"""A cautious rate, by which the needs of the other documents are estimated without tokenising them."""

type DocumentShortener = Callable[[Document, int], str]
"""Returns the text of a document in at most the given tokens."""


def replace_structured(
    collection: DocumentCollection, available_tokens: int, counter: TokenCounter, shorten: DocumentShortener
) -> dict[str | None, Document]:
    """Map the id of each structured document that gets a share of the budget to its shortened form.

    A document gets a share of `available_tokens` in proportion to its score, or what the others leave if that is more.
    It is shortened to that share and is then required. If the share is too small, it can only be sent whole.
    """
    indexes = next(collection.iter_rounds(available_tokens))
    remaining_score = sum(collection.scores[index] for index in indexes)
    remaining_characters = sum(len(collection.documents[index].text) for index in indexes)
    replacements = {}
    for index in indexes:
        document = collection.documents[index]
        score = collection.scores[index]
        remaining_characters -= len(document.text)
        fair_share = int(available_tokens * score / remaining_score) if remaining_score > score else available_tokens
        share = max(fair_share, available_tokens - remaining_characters // _CHARACTERS_PER_TOKEN)
        remaining_score -= score
        if not collection.has_structure(index):
            available_tokens -= min(share, len(document.text) // _CHARACTERS_PER_TOKEN)
            continue
        heading_tokens = counter.count_upper_bound(f"{collection.headings[index]}\n\n")
        if share - heading_tokens < _MIN_EXCERPT_TOKENS:
            continue
        text = shorten(document, share - heading_tokens)
        replacements[document.id] = replace(document, text=text, required=True)
        available_tokens -= heading_tokens + counter.count_upper_bound(escape_markup(text))
    return replacements
