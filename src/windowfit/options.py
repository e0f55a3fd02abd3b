"""The arguments of a fit besides the request and the budget, declared once for every interface."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, TypedDict

from windowfit import validation
from windowfit.errors import InvalidInput, InvalidSetting
from windowfit.messages import MAX_ITEMS
from windowfit.section_specs import SECTION_SPECS

if TYPE_CHECKING:
    from os import PathLike

    from windowfit.catalog.request_limits import RequestLimits
    from windowfit.formats.hidden_steps import HiddenSteps
    from windowfit.lore import Lore
    from windowfit.relevance.scorer import Scorer

_RANKED_SECTIONS = tuple(spec.name for spec in SECTION_SPECS if spec.accepts_scorer)
_EMBEDDED_SECTIONS = ("documents", "tools", "history")
"""The sections whose rankers combine an embedding model with their lexical match."""
_CONTENT_OPTIONS = tuple(spec.option for spec in SECTION_SPECS if spec.option)
_ITERABLE_OPTIONS = ("documents", "examples", "facts", "keep")


class FitKeywords(TypedDict, total=False):
    """The keyword arguments of `fit`, for type checkers. All but `api` and `model` are fields of `FitOptions`."""

    api: str | None
    """The wire format. If omitted, it is detected from the request and the model."""
    model: str | Sequence[str] | None
    """The model, for a request that names none. With several, the request fits each of them."""
    documents: Iterable[Any]
    examples: Iterable[Any]
    facts: Iterable[str] | Mapping[str, Any]
    keep: Iterable[int] | Callable[[Any], bool]
    lore: Lore | None
    summarize: Callable[..., Any] | None
    summary: Any
    rank: Scorer | Mapping[str, Scorer] | None


@dataclass(frozen=True, slots=True)
class FitOptions:
    """What a caller adds to a request, and the functions that a fit may call."""

    documents: Iterable[Any] = ()
    """Passages to quote beside the question: strings, mappings, `Document`s, or LangChain's or LlamaIndex's."""
    examples: Iterable[Any] = ()
    """(input, output) pairs to insert after the instructions."""
    facts: Iterable[str] | Mapping[str, Any] = ()
    """Texts that are never cut."""
    keep: Iterable[int] | Callable[[Any], bool] = ()
    """The messages to pin: their indexes, or a predicate."""
    lore: Lore | None = None
    summarize: Callable[..., Any] | None = None
    """Writes a summary of the dropped messages."""
    summary: Any = None
    """`Fitted.summary` of the previous call."""
    rank: Scorer | Mapping[str, Scorer] | None = None
    """A scoring function for all sections, or one for each section."""
    embedding_model: str | PathLike[str] | None = None
    """The budget's setting for the model that is being fitted. The pipeline sets it."""
    models: Sequence[str] = ()
    """All the models that a router may still choose from."""
    unbind_reasoning: bool = True
    """False if the caller asks the provider to drop the reasoning that an edit invalidates."""
    adds_cache_breakpoints: bool = False
    """True in a live call, which turns on caching for a model that needs breakpoints."""
    observed_limits: RequestLimits | None = None
    """Limits inferred from a provider's errors. Attachments are replaced to meet them, but they refuse no request."""
    can_expand: bool = True
    """False if nothing would answer the tool of `Budget.expand`, which is then not added."""
    hidden_steps: HiddenSteps | None = None
    """The calls of that tool that a live call has answered."""

    def __post_init__(self) -> None:
        for name in _ITERABLE_OPTIONS:
            value = getattr(self, name)
            if value is None or hasattr(value, "__next__"):
                object.__setattr__(self, name, _materialize_iterator(name, value or ()))
            elif hasattr(value, "tolist"):  # An array or a data frame's column has no truth value.
                object.__setattr__(self, name, value.tolist())
        if self.rank is not None and not callable(self.rank):
            scorers = validation.validate_table("rank", self.rank, _RANKED_SECTIONS)
            if not all(map(callable, scorers.values())):
                raise InvalidSetting("rank must be a scoring function, or a table with one for each section.")
            object.__setattr__(self, "rank", scorers)

    @property
    def adds_content(self) -> bool:
        """Whether these options add text to the request."""
        return any(getattr(self, name) for name in _CONTENT_OPTIONS)

    def get_scorer(self, section: str) -> Scorer | None:
        """Return the caller's scoring function for `section`, or else the embedding model, or else None."""
        scorer = self.rank.get(section) if isinstance(self.rank, Mapping) else self.rank
        return self.get_embedding_scorer() if scorer is None and section in _EMBEDDED_SECTIONS else scorer

    def get_embedding_scorer(self) -> Scorer | None:
        if not self.embedding_model:
            return None
        from windowfit.relevance.embeddings.scorer import EmbeddingScorer

        return EmbeddingScorer.from_setting(self.embedding_model)


def _materialize_iterator(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    """Return `values` as a tuple. A request may be fitted more than once, which would exhaust an iterator."""
    items = tuple(islice(values, MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise InvalidInput(f"`{name}` is past the limit of {MAX_ITEMS:,} entries. Pass fewer.")
    return items
