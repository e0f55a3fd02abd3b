"""Tells the model which documents it does not see, so that it does not take a selection for the whole."""

from windowfit.counting import TokenCounter
from windowfit.fitting.sections.documents.collection import DocumentCollection, SentenceSelection
from windowfit.fitting.text.markup import escape_markup

_MIN_BLOCK_TOKENS = 100
_MIN_FOCUSED_BLOCK_TOKENS = 400
"""In a smaller block, the notice would displace too much of the evidence for a specific question."""
_MAX_TITLES_SHARE = 0.12
_MAX_TITLE_CHARACTERS = 60


def format_notice(
    collection: DocumentCollection, selection: SentenceSelection, max_block_tokens: int, counter: TokenCounter
) -> str:
    """Return the last line of the block of `selection`, or "" if it needs none.

    If the question may be about the whole, the line also counts the excerpts and lists omitted titles.
    """
    if max_block_tokens < (_MIN_FOCUSED_BLOCK_TOKENS if collection.focus == 1 else _MIN_BLOCK_TOKENS):
        return ""
    omitted = [
        collection.documents[index]
        for index in collection.ranked_indexes
        if index not in selection and not collection.is_covered(index, selection)
    ]
    total = len(collection.documents)
    if collection.focus == 1:
        return f"({len(omitted)} of {total} documents omitted)" if omitted else ""

    excerpt_count = sum(len(indexes) < len(collection.sentences[index]) for index, indexes in selection.items())
    statements = [f"Incomplete: text is omitted from {excerpt_count} of these documents"] if excerpt_count else []
    if omitted:
        titles = []
        available_tokens = _MAX_TITLES_SHARE * max_block_tokens
        for document in omitted:
            title = " ".join((document.title or "").split())[:_MAX_TITLE_CHARACTERS]
            available_tokens -= counter.count_upper_bound(f"{title}; ")
            if available_tokens < 0:
                break
            titles.append(title)
        titles = list(dict.fromkeys(filter(None, titles)))
        listing = f", including {'; '.join(titles)}" if titles else ""
        statements.append(f"{len(omitted)} of {total} documents omitted{listing}")
    return escape_markup(f"({'. '.join(statements)})") if statements else ""
