"""Applies the settings of one call or one tenant on top of an adapter's budget."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from windowfit.budget import Budget
from windowfit.errors import InvalidSetting

type MergeSetting = Callable[[str, Any, Any], Any]
"""Takes a setting's name, its current value and its override, and returns the effective value."""

_MAX_TAG_COUNT = 32
_MAX_TAG_CHARACTERS = 200


def _prefer_override(name: str, current_value: Any, override: Any) -> Any:
    return {**current_value, **override} if name == "sections" else override


def apply_overrides(
    budget: Budget, overrides: Mapping[str, Any], merge_setting: MergeSetting = _prefer_override
) -> Budget:
    """Return `budget` with `overrides`. They also change its per-model tables, which would otherwise outrank them."""
    parsed_overrides = Budget.parse({"tiers": budget.tiers, **overrides})
    values = {name: getattr(parsed_overrides, name) for name in overrides if name != "models"}

    all_tiers = dict(budget.tiers)
    for table in budget.models.values():
        all_tiers |= table.get("tiers", {})

    def merge_model_setting(name: str, raw_value: Any) -> Any:
        if name not in values:
            return raw_value
        current_value = getattr(Budget.parse({"tiers": all_tiers, name: raw_value}), name)
        merged = merge_setting(name, current_value, values[name])
        # A model's table outranks the budget section by section, so it must not gain any section.
        return {section: merged[section] for section in current_value} if name == "sections" else merged

    model_tables = {
        model: {name: merge_model_setting(name, raw_value) for name, raw_value in table.items()}
        for model, table in budget.models.items()
    }
    for model, table in parsed_overrides.models.items():
        model_tables[model] = {**model_tables.get(model, {}), **table}
    settings = {name: merge_setting(name, getattr(budget, name), value) for name, value in values.items()}
    return replace(budget, models=model_tables, **settings)


def validate_tags(tags: object) -> dict[str, str]:
    """Return `tags` as strings. Raise `InvalidSetting` if they are nested, or too large to store with each record."""
    if isinstance(tags, Mapping) and not any(isinstance(value, Mapping | list) for value in tags.values()):
        string_tags = {str(name): str(value) for name, value in tags.items() if value is not None}
        max_length = max(map(len, [*string_tags, *string_tags.values()]), default=0)
        if len(string_tags) <= _MAX_TAG_COUNT and max_length <= _MAX_TAG_CHARACTERS:
            return string_tags
    raise InvalidSetting(
        f'tags must be names with string values, such as {{"task": "support"}}: at most {_MAX_TAG_COUNT}, '
        f"of up to {_MAX_TAG_CHARACTERS} characters each."
    )
