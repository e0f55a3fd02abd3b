"""`Document`, and the conversion of other libraries' documents to it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from windowfit.errors import InvalidInput

MAX_DOCUMENTS = 100_000
MAX_CHARACTERS = 100_000_000


@dataclass(frozen=True, slots=True)
class Document:
    """A passage that the answer may need. Its `id` and `title` go into the prompt, so that the answer can cite it."""

    text: str
    id: str | None = None
    title: str | None = None
    score: float | None = None
    """The retriever's score, on any scale: higher is better. NaN counts as no score."""
    group: str | None = None
    """The documents of a group are either all included in full or all dropped."""
    authority: float = 1.0
    """The trust in the source, as a factor on the document's relevance score."""
    required: bool = False
    """Whether the document must be included in full. If it cannot be, `DoesNotFit` is raised."""
    whole: bool = False
    """Whether excerpting is forbidden. The document can still be dropped."""
    date: str | None = None
    """When it was written, in any notation. A `datetime.date` is also accepted. It follows the title in the prompt."""
    url: str | None = None
    """Its address, which follows the date."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InvalidInput(f"A document's text must be a string, not {type(self.text).__name__}.")
        for name in ("id", "title", "group", "date", "url"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, str):  # Databases return integers, UUIDs and dates.
                object.__setattr__(self, name, str(value))
        if self.score is not None:
            score = _validate_number("score", self.score)
            object.__setattr__(self, "score", None if math.isnan(score) else score)
        object.__setattr__(self, "authority", _validate_number("authority", self.authority))
        if not 0 <= self.authority < math.inf:
            raise InvalidInput(f"A document's authority must be 0 or more (the default is 1); got {self.authority}.")
        if self.required not in (True, False) or self.whole not in (True, False):
            raise InvalidInput("A document's `required` and `whole` must each be true or false.")


def _validate_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except TypeError, ValueError, OverflowError:
        raise InvalidInput(f"A document's {name} must be a number, not {type(value).__name__}.") from None


_OPTIONAL_FIELD_NAMES = tuple(field.name for field in fields(Document) if field.name != "text")
_TEXT_KEYS = ("text", "page_content", "content")
_TITLE_KEYS = ("title", "file_name", "source")
_DATE_KEYS = ("date", "published", "published_at", "published_date")
_URL_KEYS = ("url", "source_url", "link", "source")


def parse_documents(values: Iterable[Any]) -> list[Document]:
    """Return `values` as documents with unique ids.

    A value is a string, a `Document`, a mapping, a LangChain or LlamaIndex document, or a (document, score) pair.
    Raise `InvalidInput` if one is malformed, or if `MAX_DOCUMENTS` or `MAX_CHARACTERS` is exceeded.
    """
    if isinstance(values, str | bytes | Mapping) or hasattr(values, "metadata") or not isinstance(values, Iterable):
        raise InvalidInput(
            f"`documents` must be a list, not {type(values).__name__}. Wrap a single document in a list."
        )
    documents: list[Document] = []
    character_count = 0
    has_only_pairs = True
    for index, value in enumerate(values):
        try:
            document = _parse_document(value)
        except InvalidInput as error:
            raise InvalidInput(f"documents[{index}]: {error}") from None
        documents.append(document)
        has_only_pairs = has_only_pairs and isinstance(value, tuple | list)
        character_count += len(document.text)
        if index >= MAX_DOCUMENTS or character_count > MAX_CHARACTERS:
            raise InvalidInput(
                f"documents[{index}] is past the limit of {MAX_DOCUMENTS:,} documents "
                f"and {MAX_CHARACTERS:,} characters in total. Pass fewer documents."
            )
    if has_only_pairs:
        documents = _negate_distances(documents)
    _assign_unique_ids(documents)
    return documents


def _parse_document(value: Any) -> Document:
    if isinstance(value, Document):
        return value
    if isinstance(value, str):
        return Document(value)
    if isinstance(value, Mapping):
        return _parse_mapping(value)
    if isinstance(value, tuple | list) and len(value) == 2:
        document, score = value
        if not isinstance(document, tuple | list):
            return replace(_parse_document(document), score=score)
    if hasattr(value, "page_content"):  # A LangChain document.
        return _parse_mapping({name: getattr(value, name, None) for name in ("page_content", "id", "metadata")})
    if hasattr(value, "get_content") and hasattr(value, "node_id"):  # A LlamaIndex node, with or without a score.
        return _parse_mapping(
            {
                "id": value.node_id,
                "score": getattr(value, "score", None),
                "metadata": value.metadata,
                "text": value.get_content(),
            }
        )
    raise InvalidInput(
        f"{type(value).__name__} is no document. Pass a string, a Document, a mapping with `text`, "
        "a LangChain or LlamaIndex document, or a (document, score) pair."
    )


def _parse_mapping(mapping: Mapping[str, Any]) -> Document:
    text = next((mapping[key] for key in _TEXT_KEYS if key in mapping), None)
    if text is None:
        raise InvalidInput(f"It has no text. Set one of the keys {', '.join(_TEXT_KEYS)}.")
    explicit_fields = {name: mapping[name] for name in _OPTIONAL_FIELD_NAMES if mapping.get(name) is not None}
    # The application defines the metadata, in which `group` or `authority` can mean anything. So it supplies only the
    # id, the title, the date, the address and the score.
    metadata = mapping["metadata"] if isinstance(mapping.get("metadata"), Mapping) else {}

    def iter_values(keys: Iterable[str]) -> Iterator[Any]:
        return filter(None, (source.get(key) for key in keys for source in (mapping, metadata)))

    score = metadata.get("relevance_score", metadata.get("score"))
    inferred_fields: dict[str, Any] = {
        "id": metadata.get("id"),
        "title": next(iter_values(_TITLE_KEYS), None),
        "date": next(iter_values(_DATE_KEYS), None),
        "url": next((value for value in iter_values(_URL_KEYS) if "://" in str(value)), None),
        "score": score if hasattr(score, "__float__") else None,
    }
    return Document(text, **inferred_fields | explicit_fields)


def _negate_distances(documents: list[Document]) -> list[Document]:
    """Negate the scores if they ascend. Vector stores return the best pair first, so such scores are distances."""
    scores = [document.score for document in documents if document.score is not None]
    if len(scores) < len(documents) or scores != sorted(scores) or len(set(scores)) < 2:
        return documents
    return [replace(document, score=-score) for document, score in zip(documents, scores, strict=True)]


def _assign_unique_ids(documents: list[Document]) -> None:
    """Make the ids unique, in place. The third document defaults to `d3`, and a duplicate gets a suffix: `faq#2`."""
    explicit_ids = {document.id for document in documents}
    assigned_ids: set[str] = set()
    last_suffixes: dict[str, int] = {}
    for index, document in enumerate(documents):
        base_id = document.id or f"d{index + 1}"
        unique_id = base_id
        while unique_id in assigned_ids or (unique_id != document.id and unique_id in explicit_ids):
            last_suffixes[base_id] = last_suffixes.get(base_id, 1) + 1
            unique_id = f"{base_id}#{last_suffixes[base_id]}"
        assigned_ids.add(unique_id)
        if unique_id != document.id:
            documents[index] = replace(document, id=unique_id)
