"""The proxy's settings: the `[serve]` table of the settings file. The rest of that file is the budget."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yarl import URL

from windowfit import validation
from windowfit.budget import Budget
from windowfit.cache import MEGABYTE
from windowfit.calls.overrides import apply_overrides, validate_tags
from windowfit.errors import InvalidSetting, suggest_name
from windowfit.insight.alerting import Rules

if TYPE_CHECKING:
    from windowfit.lore import Book

LORE_SETTINGS = (
    "books",
    "chat_budget",
    "location",
    "location_budget",
    "user",
    "char",
    "macros",
    "seed",
    "placement",
    "variables",
)
BUDGET_SETTINGS = tuple(setting.name for setting in fields(Budget))
MODES = ("enforce", "shadow")
_MAX_WORKERS = 256
_MAX_IN_FLIGHT_MB = 1 << 20
_MAX_TIMEOUT_SECONDS = 86400
# The default limits on the bytes in flight, as multiples of `max_body_mb` or of its default, whichever is higher.
_IN_FLIGHT_BODY_COUNT = 4
_TENANT_IN_FLIGHT_BODY_COUNT = 2
_DEFAULT_BODY_MB = 64
_MAX_PORT = 65535
_MAX_KEEP_DAYS = 36500
_MAX_BODY_MB = 4096
_MAX_CACHE_BYTES = 1 << 40


@dataclass(frozen=True, kw_only=True)
class ProxySettings:
    """The settings of one proxy. docs/proxy.md describes each field."""

    upstream: str
    budget: Budget = field(default_factory=Budget)
    http_proxy: str | None = field(default=None, repr=False)
    host: str = "127.0.0.1"
    port: int = 8787
    allowed_hosts: Sequence[str] = ()
    store: str | None = None
    keep_days: int | None = None
    workers: int = 1
    mode: str = "enforce"
    allow_opt_out: bool = False
    uncapped_paths: Sequence[str] = ()
    max_body_mb: int = _DEFAULT_BODY_MB
    max_in_flight_mb: int | None = None
    max_tenant_in_flight_mb: int | None = None
    client_timeout_seconds: int = 120
    upstream_timeout_seconds: int = 900
    cache_bytes: int | None = None
    """The limit of the process-wide cache. None leaves it unchanged."""
    drain_seconds: int = 25
    dashboard: bool = False
    alerts: Rules | None = None
    summary_model: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    lorebooks: Mapping[str, Book] = field(default_factory=dict)
    lore: Mapping[str, Any] = field(default_factory=dict)
    tenant_header: str | None = None
    tenants: Mapping[str, Budget] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.mode == "shadow" and self.budget.quotas:
            raise InvalidSetting('serve.mode = "shadow" enforces no quota. Remove [[quotas]], or use "enforce".')
        for name in ("max_in_flight_mb", "max_tenant_in_flight_mb"):
            limit_mb = getattr(self, name)
            if limit_mb is not None and limit_mb < self.max_body_mb:
                raise InvalidSetting(
                    f"serve.{name} ({limit_mb}) is below max_body_mb ({self.max_body_mb}), so the largest body would "
                    "never be admitted. Raise it, or lower max_body_mb."
                )

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb * MEGABYTE

    @property
    def max_in_flight_bytes(self) -> int:
        return (self.max_in_flight_mb or _IN_FLIGHT_BODY_COUNT * max(self.max_body_mb, _DEFAULT_BODY_MB)) * MEGABYTE

    @property
    def max_tenant_in_flight_bytes(self) -> int:
        default_mb = _TENANT_IN_FLIGHT_BODY_COUNT * max(self.max_body_mb, _DEFAULT_BODY_MB)
        return (self.max_tenant_in_flight_mb or default_mb) * MEGABYTE

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None, budget: Budget, **options: Any) -> ProxySettings:
        """Return the settings in the file at `path`, overridden by the command-line `options` that are not None.

        Paths in the file are relative to its directory. Raise `InvalidSetting` if a value is invalid, or if neither
        source has `upstream`.
        """
        serve_table = _read_serve_table(path) if path else {}
        overrides = {
            name: _VALIDATORS[name](f"--{name}", value) for name, value in options.items() if value is not None
        }
        directory = Path(path or "").parent
        try:
            values = _parse_serve_table(serve_table, directory) | overrides
            values["lorebooks"] = _load_lorebooks(values.get("lorebooks", {}), directory)
            values["tenants"] = {
                tenant: _build_tenant_budget(tenant, table, budget)
                for tenant, table in values.get("tenants", {}).items()
            }
        except InvalidSetting as error:
            raise InvalidSetting(f"In {path}: {error}") from None
        if "upstream" not in values:
            raise InvalidSetting("Name the server to forward to, as in --upstream https://api.openai.com.")
        return cls(budget=budget, alerts=Rules.load(path) if path else None, **values)


def read_store_url(path: str | os.PathLike[str]) -> str | None:
    """Return `[serve] store` of the settings file at `path`, or None if it is not set."""
    return _parse_serve_table(_read_serve_table(path), Path(path).parent).get("store")


def _read_serve_table(path: str | os.PathLike[str]) -> object:
    return {name.lower(): table for name, table in validation.read_toml(path).items()}.get("serve", {})


def _parse_serve_table(table: object, directory: Path) -> dict[str, Any]:
    """Return the validated values of `[serve]`. A `store` that is not a URL is resolved against `directory`."""
    values = {
        name: _VALIDATORS[name](f"serve.{name}", value)
        for name, value in validation.validate_table("serve", table, _VALIDATORS).items()
    }
    if "store" in values and "://" not in values["store"]:
        values["store"] = str(directory / values["store"])
    return values


def _load_lorebooks(paths_by_name: Mapping[str, Any], directory: Path) -> dict[str, Book]:
    if not paths_by_name:
        return {}
    from windowfit import lore

    return {
        name: lore.load(directory / _validate_string(f"serve.lorebooks.{name}", path))
        for name, path in paths_by_name.items()
    }


def _build_tenant_budget(tenant: str, table: object, budget: Budget) -> Budget:
    path = f'serve.tenants."{tenant}"'
    overrides = validation.validate_table(path, table, [name for name in BUDGET_SETTINGS if name != "quotas"])
    try:
        return apply_overrides(budget, overrides)
    except InvalidSetting as error:
        raise InvalidSetting(f"{path}.{error}") from None


def validate_http_url(path: str, value: object) -> str:
    """Return `value` as an HTTP or HTTPS URL. No error message repeats `value`, which may contain a password."""
    try:
        url = URL(_validate_string(path, value))
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidSetting(f"{path} must start with http:// or https:// and a host, as in http://127.0.0.1:8080.")
    return str(url)


def _validate_origin(path: str, value: object) -> str:
    """Return `value` as an HTTP origin, without credentials."""
    url = URL(validate_http_url(path, value))
    if url.user or url.password or url.query_string:
        raise InvalidSetting(f"{path} cannot contain a password or a query. Each client sends its own key.")
    if url.path.strip("/"):
        raise InvalidSetting(
            f"{path} takes no path, because each client's path is forwarded unchanged. Use {url.origin()}, "
            f"and end the clients' base URL with {url.path}."
        )
    return str(url.origin())


def _validate_string(path: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidSetting(f"{path} must be a non-empty string; got {value!r}.")
    return value.strip()


def _validate_tenant_header(path: str, value: object) -> str:
    name = _validate_string(path, value).lower()
    if not re.fullmatch(r"[a-z0-9_-]+", name):
        raise InvalidSetting(f'{path} must be the name of a header, such as "X-Tenant"; got {value!r}.')
    if re.search(r"authorization|api[-_]?key|cookie", name):
        raise InvalidSetting(f"{path} names a credential, and tenants are stored. Omit it to use the key's hash.")
    return name


def _validate_hostnames(path: str, value: object) -> tuple[str, ...]:
    return tuple(name.lower() for name in validation.validate_names(path, value))


def _validate_mode(path: str, value: object) -> str:
    mode = _validate_string(path, value).lower()
    if mode not in MODES:
        raise InvalidSetting(f"{path} cannot be {value!r}. {suggest_name(mode, MODES)}")
    return mode


def _validate_path_patterns(path: str, value: object) -> tuple[str, ...]:
    patterns = tuple(validation.validate_names(path, value))
    for pattern in patterns:
        if not pattern.startswith(("/", "*")):
            raise InvalidSetting(f'{path} takes URL paths, such as "/v1/batches"; got {pattern!r}.')
    return patterns


def _validate_mapping(path: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidSetting(f"{path} must be a table of names and values; got {value!r}.")
    return value


def _validate_integer(path: str, value: object, *, minimum: int, maximum: int) -> int:
    if type(value) is not int or not minimum <= value <= maximum:
        raise InvalidSetting(f"{path} must be an integer from {minimum} to {maximum:,}; got {value!r}.")
    return value


_VALIDATORS: dict[str, Callable[[str, Any], Any]] = {
    "upstream": _validate_origin,
    "http_proxy": validate_http_url,
    "host": _validate_string,
    "port": partial(_validate_integer, minimum=0, maximum=_MAX_PORT),
    "allowed_hosts": _validate_hostnames,
    "store": _validate_string,
    "keep_days": partial(_validate_integer, minimum=1, maximum=_MAX_KEEP_DAYS),
    "max_body_mb": partial(_validate_integer, minimum=1, maximum=_MAX_BODY_MB),
    "max_in_flight_mb": partial(_validate_integer, minimum=1, maximum=_MAX_IN_FLIGHT_MB),
    "max_tenant_in_flight_mb": partial(_validate_integer, minimum=1, maximum=_MAX_IN_FLIGHT_MB),
    "client_timeout_seconds": partial(_validate_integer, minimum=1, maximum=_MAX_TIMEOUT_SECONDS),
    "upstream_timeout_seconds": partial(_validate_integer, minimum=1, maximum=_MAX_TIMEOUT_SECONDS),
    "workers": partial(_validate_integer, minimum=1, maximum=_MAX_WORKERS),
    "mode": _validate_mode,
    "allow_opt_out": validation.validate_boolean,
    "uncapped_paths": _validate_path_patterns,
    "cache_bytes": partial(_validate_integer, minimum=0, maximum=_MAX_CACHE_BYTES),
    "drain_seconds": partial(_validate_integer, minimum=0, maximum=_MAX_TIMEOUT_SECONDS),
    "dashboard": validation.validate_boolean,
    "summary_model": _validate_string,
    "tags": lambda _, value: validate_tags(value),
    "lorebooks": _validate_mapping,
    "lore": lambda path, value: validation.validate_table(path, value, LORE_SETTINGS),
    "tenant_header": _validate_tenant_header,
    "tenants": _validate_mapping,
}
