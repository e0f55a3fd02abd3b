"""The budget settings that the Playground may change, and their form in a settings file.

`BudgetForm` excludes `tokenizer` and `embedding_model`, which name a path or a download.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import tomli_w
from pydantic import Field

from windowfit.budget import Budget, Section
from windowfit.dashboard.endpoints import Form

_MAX_MODEL_LENGTH = 200


class SectionForm(Form):
    min: int | None = None
    max: int | None = None


class BudgetForm(Form):
    """Overrides of the server's budget. None keeps the server's value."""

    window: int | None = None
    max_input: int | None = None
    output: int | None = None
    margin: int | None = None
    cache: bool | None = None
    cut_order: list[str] | None = None
    sections: dict[str, SectionForm] | None = None


class SettingsForm(Form):
    """The fields that every fitting endpoint takes."""

    model: str | None = Field(None, max_length=_MAX_MODEL_LENGTH)
    settings: BudgetForm = BudgetForm()


def build_budget(server_budget: Budget, form: BudgetForm, model: str | None) -> Budget:
    """Return the server's budget of `model` with the values of `form`. Bounds are merged, and overflow is cut."""
    budget = server_budget.for_model(model)
    overrides = form.model_dump(exclude_none=True)
    sections = {name: asdict(section) for name, section in budget.sections.items()}
    for name, bounds in overrides.get("sections", {}).items():
        if bounds:
            sections[name] = sections.get(name, {}) | bounds
    settings: dict[str, Any] = overrides | {"sections": sections, "models": {}, "overflow": "cut"}
    return replace(budget, **settings)


def format_settings(server_budget: Budget, budget: Budget, model: str | None) -> str:
    """Return TOML that gives `model` the settings of `budget` when it is appended to the server's settings file.

    Top-level keys would join the file's last table or duplicate its keys. A table with the exact name of the model
    does neither, and outranks both the top level and every pattern.
    """
    configured_budget = server_budget.for_model(model)
    default_budget = Budget()
    # A value that equals the server's is included too, because it may come from the command line.
    settings = {
        name: getattr(budget, name)
        for name in (*BudgetForm.model_fields, "overflow")
        if not getattr(budget, name) == getattr(configured_budget, name) == getattr(default_budget, name)
    }
    if not model:
        comment = "The request names no model. Merge these settings into the top level of windowfit.toml."
        return f"# {comment}\n{tomli_w.dumps(_to_toml_value(settings))}"
    table_name = next((name for name in server_budget.models if name.lower() == model.lower()), None)
    if table_name:
        comment = "windowfit.toml already has settings for this model. Replace their tables with these."
        settings = {**server_budget.models[table_name], **settings}
    else:
        comment = "Paste this at the end of windowfit.toml. It outranks the file's other settings for this model."
    document = {"models": {table_name or model: _to_toml_value(settings)}}
    return f"\n# {comment}\n{tomli_w.dumps(document)}"


def _to_toml_value(value: Any) -> Any:
    """Return `value` with only the types of TOML. None, and objects that only Python can set, are omitted."""
    if isinstance(value, Section):
        value = asdict(value)
    if isinstance(value, Mapping):
        table = {name: _to_toml_value(item) for name, item in value.items()}
        return {name: item for name, item in table.items() if item is not None}
    return value if isinstance(value, str | int | float | list | tuple) else None
