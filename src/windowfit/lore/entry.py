"""A lorebook entry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field, FiniteFloat

from windowfit.lore.fields import NonNegativeInt, escape_for_display, validate_as

type Keys = Annotated[Sequence[str], validate_as(tuple[str, ...])]
type Position = Literal["before", "after", "depth", "outlet"]
type EntryRole = Literal["system", "user", "assistant"]

DEFAULT_ORDER = 100
MAX_PROBABILITY_PERCENT = 100


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """A text that is added to the prompt when its keys match. Its fields are validated when it is put in a `Book`."""

    __pydantic_config__: ClassVar[ConfigDict] = ConfigDict(
        revalidate_instances="always", coerce_numbers_to_str=True, extra="forbid"
    )

    id: str = ""
    """Defaults to the entry's index in the book."""
    name: str = ""
    description: str = ""
    content: str = ""
    enabled: bool = True
    folder_id: str | None = None

    constant: bool = False
    keys: Keys = ()
    secondary_keys: Keys = ()
    selective: bool = False
    selective_logic: Literal["and", "or", "and_all", "not", "not_all"] = "and"
    case_sensitive: bool = False
    match_whole_words: bool = False
    use_regex: bool = False
    tavern_keys: bool = False
    """Parse keys as SillyTavern does: `/pattern/flags` is a pattern, and `{{user}}` and `{{char}}` are expanded."""
    scan_depth: NonNegativeInt | None = None

    order: FiniteFloat = DEFAULT_ORDER
    """The sort key in the prompt, lowest first. Without a `priority`, the lowest is also admitted first."""
    priority: FiniteFloat | None = None
    """The entry with the highest priority is admitted to the budget first."""
    ignore_budget: bool = False
    """Exempts the entry from `token_budget` and `chat_budget`. It must still fit the window."""
    position: Position = "before"
    depth: NonNegativeInt = 4
    role: EntryRole = "system"
    outlet_name: str = ""

    probability: Annotated[FiniteFloat, Field(ge=0, le=MAX_PROBABILITY_PERCENT)] | None = None
    group: str = ""
    group_weight: FiniteFloat = 100
    sticky: NonNegativeInt = 0
    cooldown: NonNegativeInt = 0
    delay: NonNegativeInt = 0
    ephemeral: NonNegativeInt = 0
    min_messages: NonNegativeInt = 0

    prevent_recursion: bool = True
    exclude_recursion: bool = False
    delay_until_recursion: bool = False

    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The unrecognised fields of the entry in its file. `save` writes them back."""

    @property
    def budget_rank(self) -> tuple[float, float]:
        """The sort key for admission to a budget, lowest first.

        `priority` is mirrored at `DEFAULT_ORDER`, so that books with and without priorities compete evenly.
        """
        if self.priority is None:
            return self.order, -DEFAULT_ORDER
        return 2 * DEFAULT_ORDER - self.priority, -self.order


def format_entry_label(entry_id: str, name: str) -> str:
    """Return `id (name)` for a message, or only the id if `name` is empty or equal to it."""
    if name and name != entry_id:
        return f"{escape_for_display(entry_id)} ({escape_for_display(name)})"
    return escape_for_display(entry_id)
