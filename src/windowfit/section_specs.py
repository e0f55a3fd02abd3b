"""The table of sections. Validation, allocation, the pipeline and the report all read it."""

from dataclasses import dataclass
from typing import Literal

type SectionGroup = Literal["fixed", "prefix", "turns", "variable"]
"""How a section takes part in a fit.

`fixed` content is never cut. `prefix` content opens the cached prefix. `turns` is the conversation. `variable` content
differs from one question to the next, so it follows the cached prefix.
"""


@dataclass(frozen=True, slots=True)
class SectionSpec:
    """One section of a fitted request."""

    name: str
    cut_rank: int | None = None
    """The position in the default `cut_order`, or None for a section that has no allocation of its own."""
    default_min_share: float = 0
    """The default `min`, as a share of the input budget."""
    accepts_scorer: bool = False
    """Whether `rank` may name this section."""
    policy: str | None = None
    """`module:Class` under `fitting.sections`, imported on first use. None if no policy or another's fills it."""
    group: SectionGroup = "turns"
    option: str | None = None
    """The `FitOptions` field that supplies the content. None if the request itself does."""
    region_policy: str | None = None
    """The policy that is used instead if the request has documents in its own messages."""


SECTION_SPECS = (
    SectionSpec("tools", 2, 0.30, accepts_scorer=True, policy="tools.policy:ToolsPolicy", group="prefix"),
    SectionSpec("instructions"),
    SectionSpec("response_format"),
    SectionSpec(
        "examples", 5, accepts_scorer=True, policy="examples:ExamplesPolicy", group="prefix", option="examples"
    ),
    SectionSpec("digest"),
    SectionSpec("history", 4, 0.30, accepts_scorer=True, policy="history.policy:HistoryPolicy"),
    SectionSpec("tool_results", 3),
    SectionSpec("lore", 1, 0.25, policy="lore.policy:LorePolicy", group="variable", option="lore"),
    SectionSpec("recall"),
    SectionSpec(
        "documents",
        0,
        0.25,
        accepts_scorer=True,
        policy="documents.policy:DocumentsPolicy",
        group="variable",
        option="documents",
        region_policy="inline:InlineDocumentsPolicy",
    ),
    SectionSpec("facts", policy="facts:FactsPolicy", group="fixed", option="facts"),
    SectionSpec("question"),
)
"""In prompt order, which is also the order of the report."""

SECTION_ORDER = tuple(spec.name for spec in SECTION_SPECS)
_CUT_RANKS = {spec.name: spec.cut_rank for spec in SECTION_SPECS if spec.cut_rank is not None}
DEFAULT_CUT_ORDER = tuple(sorted(_CUT_RANKS, key=_CUT_RANKS.__getitem__))
