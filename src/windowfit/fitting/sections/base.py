"""The protocol that every section implements. `section_specs.py` lists the sections."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from windowfit.budget import Budget
from windowfit.counting import TokenCounter
from windowfit.fitting.allocation import Allocation, Demand, SectionBounds
from windowfit.fitting.conversation.turns import Conversation
from windowfit.fitting.limits import Limits
from windowfit.fitting.selection import Selection
from windowfit.flow import Flow
from windowfit.formats.base import ParsedRequest
from windowfit.options import FitOptions

if TYPE_CHECKING:
    from windowfit.fitting.inline.regions import Region

SEPARATOR_TOKENS = 2
"""The blank line between two texts of one message."""


@dataclass(slots=True)
class FitContext:
    """The inputs of a fit for one model."""

    request: ParsedRequest
    budget: Budget
    options: FitOptions
    counter: TokenCounter
    conversation: Conversation
    regions: Sequence[Region] = ()
    """The documents in the request's own messages. `request` and `conversation` have them emptied."""
    full_request: ParsedRequest | None = None
    """The request with the content of `regions`, if there are any."""


class SectionPolicy(ABC):
    """Chooses the content of one section.

    A policy is created once for a request, so it can rank its content once. `measure_demands`, `select_content` and
    `complete_selection` are then called in this order for each attempt.
    """

    def __init__(self, context: FitContext) -> None:
        self.context = context

    def load_content(self) -> Flow[None]:
        """Do the preparation that may have to wait for a model. It is called once, before the first attempt."""
        yield from ()

    @abstractmethod
    def measure_demands(self, available_tokens: int, bounds: Mapping[str, SectionBounds]) -> dict[str, Demand]:
        """Return the demand of each section that this policy fills. Above `available_tokens`, it need not be exact."""

    @abstractmethod
    def select_content(self, allocation: Allocation) -> Selection:
        """Return the content that fits the section's share."""

    def complete_selection(self, selection: Selection, unused_tokens: int, limits: Limits) -> Flow[Selection]:
        """Return the final selection, which may spend the `unused_tokens` that all sections have left."""
        yield from ()
        return selection

    def count_offered_tokens(self) -> dict[str, int]:
        """Return the size of the content that the options supplied, before any cut, by section."""
        return {}
