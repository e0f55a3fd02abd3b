"""Parses evaluation cases: a question or request, with its expected evidence and answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from windowfit.documents import Document, parse_documents
from windowfit.errors import InvalidInput

MAX_CASES = 100_000

_FIELD_ALIASES = {"answers": "answer", "source": "sources", "gold": "sources", "document": "documents"}


@dataclass(frozen=True, slots=True)
class Case:
    """One evaluation case. It has a `request` in any format, or a `question` from which a request is built."""

    location: str
    """The origin of the case, such as a file and line, for error messages."""
    question: str
    request: Mapping[str, Any] | None
    documents: Sequence[Document]
    examples: Any
    facts: Any
    evidence: tuple[str, ...]
    """The texts that the fitted request must all contain."""
    answers: tuple[str, ...]
    """The accepted answers. A correct reply contains at least one."""
    sources: tuple[str, ...]
    """The ids of the documents that the reply should cite."""
    fields: Mapping[str, Any]
    """The unparsed case, for a grader that reads additional fields."""

    @classmethod
    def parse(cls, value: object, location: str) -> Self:
        """Return the case that the mapping `value` describes. Raise `InvalidInput`, prefixed with `location`."""
        try:
            if not isinstance(value, Mapping):
                raise InvalidInput(f"A case must be an object with a `question`; got a {type(value).__name__}.")
            fields = _normalize_fields(value)
            question = fields.get("question", "")
            request = fields.get("request")
            if not isinstance(question, str) or not isinstance(request, Mapping | None):
                raise InvalidInput("`question` must be a string, and `request` must be an object.")
            if not (question or request):
                raise InvalidInput(
                    f"A case needs a `question` or a `request`. It has: {', '.join(fields) or 'nothing'}."
                )
            return cls(
                location=location,
                question=question,
                request=request,
                documents=parse_documents(fields.get("documents", ())),
                examples=fields.get("examples", ()),
                facts=fields.get("facts", ()),
                evidence=_parse_texts(fields, "evidence"),
                answers=_parse_texts(fields, "answer"),
                sources=_parse_texts(fields, "sources"),
                fields=value,
            )
        except InvalidInput as error:
            raise InvalidInput(f"{location}: {error}") from None


def parse_cases(values: Iterable[Any]) -> list[Case]:
    """Return `values` as cases. Raise `InvalidInput` if there are none, too many, or a malformed one."""
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidInput(f"`cases` must be a list; got a {type(values).__name__}.")
    cases = []
    for index, value in enumerate(values):
        if index == MAX_CASES:
            raise InvalidInput(f"There are over {MAX_CASES:,} cases. A sample of a few hundred gives the same curve.")
        cases.append(value if isinstance(value, Case) else Case.parse(value, f"cases[{index}]"))
    if not cases:
        raise InvalidInput("There are no cases. Pass at least one, with a `question` and its `evidence` or `answer`.")
    return cases


def normalize_field_name(key: object) -> str:
    """Return the canonical name of the case field `key`, ignoring letter case and resolving aliases."""
    name = str(key).strip().lower()
    return _FIELD_ALIASES.get(name, name)


def _normalize_fields(raw_fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the non-empty fields by canonical name."""
    fields: dict[str, Any] = {}
    for key, value in raw_fields.items():
        if value is not None and value != "":
            name = normalize_field_name(key)
            if name in fields:
                raise InvalidInput(f"`{name}` is set twice, in two spellings. Remove one.")
            fields[name] = value
    return fields


def _parse_texts(fields: Mapping[str, Any], name: str) -> tuple[str, ...]:
    value = fields.get(name, ())
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise InvalidInput(f"`{name}` must be a string or a list of strings.")
    return tuple(text for item in items if (text := str(item).strip()))
