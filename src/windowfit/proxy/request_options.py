"""Parses the `windowfit` field of a request body.

The field is untrusted: it can tighten the server's budget but not loosen it, and it cannot name a file or a host.
"""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from windowfit import validation
from windowfit.budget import Budget, Section
from windowfit.calls import CallOptions
from windowfit.calls.overrides import apply_overrides, validate_tags
from windowfit.errors import InvalidSetting, suggest_name
from windowfit.options import FitOptions
from windowfit.proxy.settings import BUDGET_SETTINGS, LORE_SETTINGS, ProxySettings

if TYPE_CHECKING:
    from windowfit.lore import Lore

_LIST_OPTIONS = tuple(option.name for option in fields(FitOptions) if option.default == () and option.name != "models")
"""The options of `fit` that a client can send as JSON lists. `models` is derived from the server's budget."""
_FIELD_KEYS = (*_LIST_OPTIONS, "lore", "tier", "tags", "budget")
_MAXIMUM_SETTINGS = ("window", "max_input", "max_cost")
_UNRESTRICTED_SETTINGS = ("output", "cut_order", "cache", "late_instructions")
"""These change what is sent within the limits, and change no limit."""
_PERMITTED_CHOICES = {"overflow": ("refuse",), "on_length": ("pass", "raise")}
"""The values that never cost more than the server's value."""
_ADDITIVE_SETTINGS = ("keep_tools", "keep_results", "inline_documents")
"""The client's names are added to the server's."""
_CLIENT_SETTINGS = (
    *_MAXIMUM_SETTINGS,
    "margin",
    "sections",
    *_UNRESTRICTED_SETTINGS,
    *_ADDITIVE_SETTINGS,
    *_PERMITTED_CHOICES,
)
_LORE_BUDGET_SETTINGS = ("chat_budget", "location_budget")


def extract_call_options(body: dict[str, Any], settings: ProxySettings, tenant: str) -> CallOptions:
    """Remove the `windowfit` field from `body`, and return it merged with `settings`.

    Raise `InvalidSetting` if the field is invalid or has a setting that only the server can set.
    """
    field = body.pop("windowfit", None)
    requested = {} if field is None else _remove_nulls(validation.validate_table("windowfit", field, _FIELD_KEYS))
    list_options = {name: _validate_list(name, requested[name]) for name in _LIST_OPTIONS if name in requested}
    return CallOptions(
        budget=_resolve_budget(settings.tenants.get(tenant, settings.budget), requested),
        fit_options=FitOptions(**list_options, lore=resolve_lore(settings, requested.get("lore", {}))),
        tenant=tenant,
        tags={**validate_tags(requested.get("tags", {})), **settings.tags},
        summary_model=settings.summary_model,
        is_trusted=False,
    )


def _remove_nulls(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if value is not None}


def _validate_list(name: str, value: object) -> Any:
    if isinstance(value, list) or (name == "facts" and isinstance(value, dict)):
        return value
    raise InvalidSetting(f"windowfit.{name} must be a list.")


def _resolve_budget(server_budget: Budget, requested: Mapping[str, Any]) -> Budget:
    """Return `server_budget`, tightened by the `budget` and `tier` of the field."""
    overrides = validation.validate_table("windowfit.budget", requested.get("budget", {}), BUDGET_SETTINGS)
    # Checked before any value is parsed: `tokenizer` names a file, and `prices` could defeat `max_cost`.
    for name in overrides:
        if name not in _CLIENT_SETTINGS:
            raise InvalidSetting(f"Only the server sets {name}. windowfit.budget takes: {', '.join(_CLIENT_SETTINGS)}.")
    overrides = _remove_nulls(overrides)
    if "tier" in requested:
        overrides["output"] = requested["tier"]
    if not overrides:
        return server_budget
    try:
        return apply_overrides(server_budget, overrides, _tighten_setting)
    except InvalidSetting as error:
        raise InvalidSetting(f"windowfit.budget.{error}") from None


def _tighten_setting(name: str, server_value: Any, client_value: Any) -> Any:
    """Return the stricter value of the setting `name`. Raise `InvalidSetting` if `client_value` could be looser."""
    if name == "window" and server_value is None:
        raise InvalidSetting("window could exceed the model's window, because the server sets none. Set max_input.")
    if name in _MAXIMUM_SETTINGS:
        return client_value if server_value is None else min(server_value, client_value)
    if name in _ADDITIVE_SETTINGS:
        return tuple(dict.fromkeys([*server_value, *client_value]))
    if name == "margin":
        return max(server_value, client_value)
    if name == "sections":
        sections = dict(server_value)
        for section_name, section in client_value.items():
            sections[section_name] = _tighten_section(section_name, server_value.get(section_name, Section()), section)
        return sections
    if name in _PERMITTED_CHOICES and client_value != server_value and client_value not in _PERMITTED_CHOICES[name]:
        choices = " or ".join(map(repr, _PERMITTED_CHOICES[name]))
        raise InvalidSetting(f"{name} can only be the server's value, or {choices}.")
    return client_value


def _tighten_section(name: str, server_section: Any, client_section: Any) -> Section:
    """Return the section with the lower `max`. A bound is a token count if it is an int, and otherwise a share."""
    if client_section.min is not None or client_section.max is None:
        raise InvalidSetting(f"sections.{name} takes `max` and nothing else. Only the server sets `min`.")
    maximum = client_section.max
    if server_section.max is not None:
        if type(server_section.max) is not type(maximum):
            unit = "tokens" if isinstance(server_section.max, int) else "a share"
            raise InvalidSetting(f"sections.{name}.max must be given as {unit}, like the server's value.")
        maximum = min(server_section.max, maximum)
    has_same_unit = type(server_section.min) is type(maximum)
    return Section(min=min(server_section.min, maximum) if has_same_unit else None, max=maximum)


def resolve_lore(settings: ProxySettings, field: object) -> Lore | None:
    """Return the server's `[serve.lore]`, overridden by the client's `lore` field, or None if neither names a book.

    Books are named as in `[serve.lorebooks]`. A client cannot raise a lore budget that the server sets.
    """
    requested = validation.validate_table("windowfit.lore", field, LORE_SETTINGS)
    values = {**settings.lore, **_remove_nulls(requested)}
    book_names = validation.validate_names("lore.books", values.pop("books", ()))
    if not book_names:
        if requested.keys() - {"books"}:
            raise InvalidSetting("windowfit.lore needs `books`: the names of some of the server's lorebooks.")
        return None
    for name in book_names:
        if name not in settings.lorebooks:
            hint = suggest_name(name, settings.lorebooks) if settings.lorebooks else "Add it to [serve.lorebooks]."
            raise InvalidSetting(f"The server has no lorebook called {name!r}. {hint}")

    from windowfit.lore import Lore, State

    state = State(values.pop("variables")) if "variables" in values else None
    lore = Lore([settings.lorebooks[name] for name in dict.fromkeys(book_names)], state=state, **values)
    for name in _LORE_BUDGET_SETTINGS:
        max_tokens = settings.lore.get(name)
        if max_tokens and not 0 < getattr(lore, name) <= max_tokens:  # A budget of 0 means no limit.
            lore = replace(lore, **{name: max_tokens})
    return lore
