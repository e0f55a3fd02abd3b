"""The settings that limit the size of a request and determine what is cut when it exceeds them."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any, Literal

from windowfit import validation
from windowfit.errors import InvalidSetting
from windowfit.prices import Prices
from windowfit.quotas import Quota, validate_quotas
from windowfit.section_specs import DEFAULT_CUT_ORDER

SECTIONS = (*DEFAULT_CUT_ORDER, "output")
TIERS = {"classify": 64, "extract": 512, "chat": 1000, "code": 4000, "report": 4000}
"""The output token limit of each kind of task."""
_TIER_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
_LENGTH_POLICIES = ("auto", "pass", "raise", "continue", "outline")
MAX_ROUNDS = 100
_MAX_TOOL_PATTERNS = 256
_MAX_TOOL_PATTERN_CHARACTERS = 256
_PATH_SETTINGS = ("tokenizer", "embedding_model")
_NON_MODEL_SETTINGS = ("models", "quotas")
"""The settings that a table in `models` cannot override."""
_NON_BUDGET_TABLES = ("serve", "alerts")
"""The tables of a settings file that are not part of its budget."""


type InlineMarker = str | Sequence[str]
"""A tag name, a pair of the literal texts before and after a region, or `ATTACHMENTS`."""
ATTACHMENTS = "attachments"
_MAX_INLINE_MARKERS = 32
_MAX_MARKER_CHARACTERS = 1000


@dataclass(frozen=True, slots=True)
class Section:
    """The size limits of a section. An integer is a token count; a float or "25%" is a share of the input budget."""

    min: int | float | str | None = None
    max: int | float | str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "min", _validate_bound("min", self.min))
        object.__setattr__(self, "max", _validate_bound("max", self.max))
        min_tokens, max_tokens = self.resolve_bounds(validation.MAX_TOKENS)
        has_same_unit = type(self.min) is type(self.max)
        if has_same_unit and min_tokens is not None and max_tokens is not None and min_tokens > max_tokens:
            raise InvalidSetting(f"min ({self.min}) is above max ({self.max}). Lower min or raise max.")

    def resolve_bounds(self, total_tokens: int) -> tuple[int | None, int | None]:
        """Return `min` and `max` in tokens, where a share is a fraction of `total_tokens`. An unset bound is None."""
        return _resolve_bound(self.min, total_tokens), _resolve_bound(self.max, total_tokens)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The limits that a request must fit. The default is the window of its model. See docs/reference.md."""

    window: int | None = None
    max_input: int | None = None
    max_cost: Decimal | float | str | None = None
    max_images: int | None = None
    max_request_bytes: int | None = None
    output: int | str | None = None
    tiers: Mapping[str, int] = field(default_factory=dict, hash=False)
    """Output token limits by name. They add to `TIERS`, or replace its entries."""
    margin: int = 200
    sections: Mapping[str, Section] = field(default_factory=dict, hash=False)
    cut_order: Sequence[str] = DEFAULT_CUT_ORDER
    overflow: Literal["cut", "refuse", "stages"] = "cut"
    fallback_models: Sequence[str] = ()
    cache: bool = True
    cache_breakpoints: bool = True
    late_instructions: Literal["keep", "history"] = "keep"
    keep_tools: Sequence[str] = ()
    keep_results: Sequence[str] = ()
    inline_documents: Sequence[InlineMarker] = ()
    expand: bool = False
    tokenizer: str | os.PathLike[str] | Callable[[str], int] | None = None
    embedding_model: str | os.PathLike[str] | None = None
    input_cap: int | None = None
    output_cap: int | None = None
    prices: Prices | None = None

    # Only `wrap` and the proxy read these. See docs/calls.md and docs/output.md.
    on_length: str | Mapping[str, str] = field(default="auto", hash=False)
    max_rounds: int = 4
    stream_cap: int | Literal["limit"] | None = None
    discover: bool = True
    remote_count: bool = False
    retry_silent_cut: bool = False
    report_uncut_usage: bool = False
    quotas: Sequence[Quota] = ()

    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    """The overrides for each model name or pattern, such as `qwen*`."""

    def __post_init__(self) -> None:
        values = self.__dict__
        for name, validate in _VALIDATORS.items():
            value = values[name]
            if value is not _DEFAULTS[name]:
                values[name] = validate(name, value)
        self._validate_tier_names()
        if self.window and isinstance(self.output, int) and self.output + self.margin >= self.window:
            raise InvalidSetting(
                f"output ({self.output:,}) and margin ({self.margin:,}) leave no input in a window of {self.window:,}. "
                "Lower them, or raise window."
            )
        for pattern, overrides in self.models.items():
            try:
                self._apply_overrides(overrides)
            except InvalidSetting as error:
                raise InvalidSetting(f'models."{pattern}".{error}') from None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Budget:
        """Return a budget from JSON or TOML `values`. Raise `InvalidSetting` for an unknown key or an invalid value."""
        return cls(**validation.validate_table("", values, _DEFAULTS))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Budget:
        """Return the budget in the TOML file at `path`. A path in it is relative to the file's directory."""
        values = {
            key: value for key, value in validation.read_toml(path).items() if key.lower() not in _NON_BUDGET_TABLES
        }
        try:
            budget = cls.parse(values)
        except InvalidSetting as error:
            raise InvalidSetting(f"In {path}: {error}") from None

        directory = os.path.dirname(os.path.abspath(path))
        models = {
            pattern: {**overrides, **_resolve_paths(overrides, directory)}
            for pattern, overrides in budget.models.items()
        }
        return replace(budget, models=models, **_resolve_paths(vars(budget), directory))

    def for_model(self, name: str | None) -> Budget:
        """Return this budget with the overrides that match the model `name`: patterns in order, then the exact name."""
        if not self.models or not name:
            return self
        from fnmatch import fnmatchcase

        name = name.lower()
        budget = self
        for pattern in sorted(self.models, key=lambda pattern: pattern.lower() == name):
            if pattern.lower() == name or fnmatchcase(name, pattern.lower()):
                budget = budget._apply_overrides(self.models[pattern])
        return budget

    @property
    def length_policy(self) -> str:
        """The `on_length` policy for this budget's output tier."""
        if isinstance(self.on_length, str):
            return self.on_length
        tier = self.output if isinstance(self.output, str) else "chat"
        return self.on_length.get(tier, "auto")

    def get_tier_limit(self, tier: str) -> int:
        """Return the output token limit of `tier`."""
        return self.tiers.get(tier) or TIERS[tier]

    def _validate_tier_names(self) -> None:
        """Normalise the tiers that `output` and `on_length` name. Raise `InvalidSetting` for an undefined one."""
        tier_names = [*TIERS, *self.tiers]
        if isinstance(self.output, str):
            self.__dict__["output"] = validation.validate_choice("output", self.output, tier_names)
        if isinstance(self.on_length, Mapping):
            policies_by_tier = validation.validate_table("on_length", self.on_length, tier_names)
            self.__dict__["on_length"] = MappingProxyType(policies_by_tier)

    def _apply_overrides(self, overrides: Mapping[str, Any]) -> Budget:
        """Return a copy with `overrides` and without `models`. `sections` and `tiers` are merged by name."""
        sections = {**self.sections, **_validate_sections("sections", overrides.get("sections", {}))}
        tiers = {**self.tiers, **_validate_tiers("tiers", overrides.get("tiers", {}))}
        return replace(self, **{**overrides, "sections": sections, "tiers": tiers, "models": {}})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).parse, (_to_plain_dict(self.__dict__),)


def to_model_table(budget: Budget) -> dict[str, Any]:
    """Return the settings of `budget` as an entry of `Budget.models`."""
    return {name: value for name, value in vars(budget).items() if name not in _NON_MODEL_SETTINGS}


def _to_plain_dict(value: Any) -> Any:
    """Return `value` with each nested mapping as a `dict`, since `MappingProxyType` cannot be pickled."""
    return {key: _to_plain_dict(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _resolve_bound(bound: int | float | str | None, total_tokens: int) -> int | None:
    if bound is None:
        return None
    return int(bound * total_tokens) if isinstance(bound, float) else int(bound)


def _resolve_paths(settings: Mapping[str, Any], directory: str) -> dict[str, Any]:
    """Return those of `settings` that name an existing path in `directory`, joined to it. Other values are names."""
    paths = {name: os.path.join(directory, settings[name]) for name in _PATH_SETTINGS if settings.get(name)}
    return {name: path for name, path in paths.items() if os.path.exists(path)}


def _validate_bound(path: str, value: object) -> int | float | None:
    """Return a token count as an `int`, a share or percentage as a `float` from 0 to 1, or None."""
    if isinstance(value, str) and value.strip().endswith("%"):
        percentage = value.strip().removesuffix("%").strip()
        if percentage.replace(".", "", 1).isdecimal():
            value = float(percentage) / 100
    if isinstance(value, float) and 0 <= value <= 1:
        return value
    if value is None or (type(value) is int and 0 <= value <= validation.MAX_TOKENS):
        return value
    raise InvalidSetting(f'{path} must be tokens, such as 2000, or a share, such as 0.25 or "25%"; got {value!r}.')


def _validate_sections(path: str, value: object) -> Mapping[str, Section]:
    sections = validation.validate_table(path, value, SECTIONS)
    for name, section in sections.items():
        if not isinstance(section, Section):
            bounds = validation.validate_table(f"{path}.{name}", section, ("min", "max"))
            try:
                sections[name] = Section(**bounds)
            except InvalidSetting as error:
                raise InvalidSetting(f"{path}.{name}.{error}") from None
    return MappingProxyType(sections)


def _validate_cut_order(path: str, value: object) -> tuple[str, ...]:
    """Return the sections in `value`, followed by the remaining ones in their default order."""
    section_names = [
        validation.validate_choice(f"{path}[{index}]", name, DEFAULT_CUT_ORDER)
        for index, name in enumerate(validation.validate_names(path, value))
    ]
    return tuple(dict.fromkeys([*section_names, *DEFAULT_CUT_ORDER]))


def _validate_tokens_or_choice(path: str, value: object, choices: Collection[str]) -> int | str:
    if isinstance(value, str):
        return validation.validate_choice(path, value, choices)
    return validation.validate_tokens(path, value)


def _validate_output(path: str, value: object) -> int | str:
    """A name is checked later, once `tiers` is validated."""
    return value if isinstance(value, str) else validation.validate_tokens(path, value)


def _validate_tiers(path: str, value: object) -> Mapping[str, int]:
    if not isinstance(value, Mapping):
        raise InvalidSetting(f"{path} must be a table of output limits, such as {{summary = 300}}; got {value!r}.")
    limits_by_tier = {}
    for key, limit in value.items():
        name = validation.normalize_name(key)
        if not _TIER_NAME.fullmatch(name):
            raise InvalidSetting(f"{path} has the name {key!r}. Use a letter and up to 63 letters, digits, _ or -.")
        limits_by_tier[name] = validation.validate_tokens(f"{path}.{key}", limit)
    return MappingProxyType(limits_by_tier)


def _validate_on_length(path: str, value: object) -> str | Mapping[str, str]:
    if not isinstance(value, Mapping):
        return validation.validate_choice(path, value, _LENGTH_POLICIES)
    policies_by_tier = {
        tier: validation.validate_choice(f"{path}.{tier}", policy, _LENGTH_POLICIES) for tier, policy in value.items()
    }
    return MappingProxyType(policies_by_tier)


def _validate_positive_integer(path: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise InvalidSetting(f"{path} must be a whole number of at least 1; got {value!r}.")
    return value


def _validate_max_rounds(path: str, value: object) -> int:
    if type(value) is not int or not 1 <= value <= MAX_ROUNDS:
        raise InvalidSetting(f"{path} must be a whole number from 1 to {MAX_ROUNDS}; got {value!r}.")
    return value


def _validate_tool_patterns(path: str, value: object) -> tuple[str, ...]:
    patterns = validation.validate_names(path, sorted(value, key=str) if isinstance(value, set | frozenset) else value)
    if len(patterns) > _MAX_TOOL_PATTERNS or any(len(pattern) > _MAX_TOOL_PATTERN_CHARACTERS for pattern in patterns):
        raise InvalidSetting(
            f"{path} takes at most {_MAX_TOOL_PATTERNS} names of at most {_MAX_TOOL_PATTERN_CHARACTERS} characters. "
            'Use a glob pattern, such as "mcp__git__*".'
        )
    return patterns


def _validate_inline_documents(path: str, value: object) -> tuple[InlineMarker, ...]:
    markers = [value] if isinstance(value, str) else value
    if not isinstance(markers, list | tuple) or len(markers) > _MAX_INLINE_MARKERS:
        raise InvalidSetting(f"{path} must be a list of at most {_MAX_INLINE_MARKERS} markers; got {value!r:.200}.")
    return tuple(_validate_inline_marker(f"{path}[{index}]", marker) for index, marker in enumerate(markers))


def _validate_inline_marker(path: str, value: object) -> InlineMarker:
    match value:
        case str(name) if len(name) <= _MAX_MARKER_CHARACTERS and re.fullmatch(r"[^\W\d][\w:.-]*", name):
            return ATTACHMENTS if name.lower() == ATTACHMENTS else name
        case [str(start), str(end)] if 0 < max(len(start), len(end)) <= _MAX_MARKER_CHARACTERS:
            return start, end
    raise InvalidSetting(
        f'{path} must be a tag name such as "context", "{ATTACHMENTS}", or a pair such as ["Context:", "Question:"] '
        f"of at most {_MAX_MARKER_CHARACTERS:,} characters each; got {value!r:.200}."
    )


def _validate_tokenizer(path: str, value: object) -> object:
    if not value or not (isinstance(value, str | os.PathLike) or callable(value)):
        raise InvalidSetting(f"{path} must be a name, a directory, or a function that counts a text; got {value!r}.")
    return value


def _validate_embedding_model(path: str, value: object) -> object:
    if not value or not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InvalidSetting(
            f"{path} must be a Hugging Face name or a directory; got {value!r}. Pass a scoring function as `rank`."
        )
    return value


def _validate_models(path: str, value: object) -> Mapping[str, Mapping[str, Any]]:
    if not isinstance(value, Mapping) or not all(isinstance(pattern, str) for pattern in value):
        raise InvalidSetting(f"{path} must be a table with the settings of each model; got {value!r}.")
    setting_names = [name for name in _DEFAULTS if name not in _NON_MODEL_SETTINGS]
    overrides_by_pattern = {
        pattern: MappingProxyType(validation.validate_table(f'{path}."{pattern}"', overrides, setting_names))
        for pattern, overrides in value.items()
    }
    return MappingProxyType(overrides_by_pattern)


_DEFAULTS = {setting.name: setting.default for setting in fields(Budget)}
_VALIDATORS: dict[str, Callable[[str, object], object]] = {
    "window": validation.validate_tokens,
    "max_input": validation.validate_tokens,
    "max_cost": validation.validate_money,
    "max_images": _validate_positive_integer,
    "max_request_bytes": _validate_positive_integer,
    "output": _validate_output,
    "tiers": _validate_tiers,
    "margin": partial(validation.validate_tokens, minimum=0),
    "sections": _validate_sections,
    "cut_order": _validate_cut_order,
    "overflow": partial(validation.validate_choice, choices=("cut", "refuse", "stages")),
    "fallback_models": validation.validate_names,
    "cache": validation.validate_boolean,
    "cache_breakpoints": validation.validate_boolean,
    "late_instructions": partial(validation.validate_choice, choices=("keep", "history")),
    "keep_tools": _validate_tool_patterns,
    "keep_results": _validate_tool_patterns,
    "inline_documents": _validate_inline_documents,
    "expand": validation.validate_boolean,
    "tokenizer": _validate_tokenizer,
    "embedding_model": _validate_embedding_model,
    "input_cap": validation.validate_tokens,
    "output_cap": validation.validate_tokens,
    "prices": lambda _, value: Prices.parse(value),
    "on_length": _validate_on_length,
    "max_rounds": _validate_max_rounds,
    "stream_cap": partial(_validate_tokens_or_choice, choices=("limit",)),
    "discover": validation.validate_boolean,
    "remote_count": validation.validate_boolean,
    "retry_silent_cut": validation.validate_boolean,
    "report_uncut_usage": validation.validate_boolean,
    "quotas": validate_quotas,
    "models": _validate_models,
}
