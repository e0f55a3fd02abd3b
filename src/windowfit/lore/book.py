"""A lorebook: its entries and its limits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field

from windowfit.errors import InvalidInput
from windowfit.lore.entry import Entry, format_entry_label
from windowfit.lore.fields import FieldPath, NonNegativeInt, format_path, validate_as, validate_fields
from windowfit.lore.index import EntryIndex

DEFAULT_TOKEN_BUDGET = 2048
MAX_ENTRY_LIMIT = 1000
MAX_RECURSION_DEPTH = 10


@dataclass(frozen=True)
class Book:
    """An immutable lorebook. It is indexed on first use, so reuse it between replies.

    `dataclasses.replace` returns a modified copy. An invalid field raises `InvalidInput`.
    """

    entries: Annotated[Sequence[Entry], validate_as(Annotated[tuple[Entry, ...], Field(fail_fast=True)])] = field(
        default=(), repr=False
    )
    _: KW_ONLY
    id: str = ""
    """The book's key in `State.books`. Defaults to `name`."""
    name: str = ""
    enabled: bool = True
    scan_depth: NonNegativeInt = 2
    token_budget: NonNegativeInt = DEFAULT_TOKEN_BUDGET
    entry_limit: Annotated[int, Field(ge=1, le=MAX_ENTRY_LIMIT)] = 100
    recursive_scanning: bool = False
    max_recursion_depth: Annotated[int, Field(ge=1, le=MAX_RECURSION_DEPTH)] = 3
    character: str = ""
    """The name on the character card that contained the book. It is the default value of `{{char}}`."""
    folders: Annotated[Sequence[Mapping[str, Any]], validate_as(tuple[dict[str, Any], ...])] = field(
        default=(), repr=False
    )
    """Marinara's entry folders. Each has an `id`, and may have `enabled` and `parentFolderId`."""
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The unrecognised fields of the book in its file. `save` writes them back."""
    envelope: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The fields that enclose the book in its file. `save` writes them back."""
    source: str = field(default="", compare=False)
    """The path of the file that the book was loaded from."""
    notes: Annotated[Sequence[str], validate_as(tuple[str, ...])] = field(default=(), compare=False)
    """One line for each unsupported feature that the file uses."""

    def __post_init__(self) -> None:
        validate_fields(self, InvalidInput, self._describe_field)
        unique_ids = make_ids_unique(entry.id or str(index) for index, entry in enumerate(self.entries))
        entries = tuple(
            entry if entry.id == unique_id else replace(entry, id=unique_id)
            for entry, unique_id in zip(self.entries, unique_ids, strict=True)
        )
        object.__setattr__(self, "entries", entries)
        object.__setattr__(self, "id", self.id or self.name or "book")

    def _describe_field(self, path: FieldPath) -> str:
        match path:
            case ("entries", entry_index, *entry_path) if entry_path and isinstance(self.entries, Sequence):
                entry: Any = self.entries[int(entry_index)]
                # Importers pass dictionaries, which validation has not converted yet.
                if isinstance(entry, dict):
                    entry_id, name = entry.get("id"), entry.get("name")
                else:
                    entry_id, name = entry.id, entry.name
                label = format_entry_label(str(entry_id or entry_index), str(name or ""))
                return f"In entry {label}, {format_path(tuple(entry_path))}"
            case _:
                return f"The book's {format_path(path)}"

    @cached_property
    def index(self) -> EntryIndex:
        """The index of the entries that are enabled and have no disabled parent."""
        disabled_ids = self._find_disabled_parent_ids()
        entries = tuple(entry for entry in self.entries if entry.enabled and entry.folder_id not in disabled_ids)
        return EntryIndex(entries, self.scan_depth)

    def _find_disabled_parent_ids(self) -> set[str]:
        """Return the ids of the disabled nodes of `folders`, and of all their descendants."""
        child_ids: dict[str, list[str]] = {}
        for node in self.folders:
            child_ids.setdefault(str(node.get("parentFolderId")), []).append(str(node.get("id")))
        disabled_ids = [str(node.get("id")) for node in self.folders if node.get("enabled") in (False, "false")]
        # The list grows during the iteration. Each parent is popped once, so a cycle terminates.
        for node_id in disabled_ids:
            disabled_ids += child_ids.pop(node_id, ())
        return set(disabled_ids)


def make_ids_unique(ids: Iterable[str]) -> Iterator[str]:
    """Yield `ids`, with the suffix `#2`, `#3` and so on after each duplicate."""
    use_counts: dict[str, int] = {}
    for original_id in ids:
        unique_id = original_id
        while unique_id in use_counts:
            use_counts[original_id] += 1
            unique_id = f"{original_id}#{use_counts[original_id]}"
        use_counts[unique_id] = 1
        yield unique_id
