"""Options of the commands that query the store."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from windowfit import insight
from windowfit.budget import Budget
from windowfit.cli.options import add_options, decode_argument, resolve_config_path
from windowfit.errors import InvalidSetting
from windowfit.quotas import Quota

if TYPE_CHECKING:
    from windowfit.store import Store

store_option = click.option(
    "--store",
    "store_url",
    metavar="URL",
    help="A file, sqlite:///PATH or postgresql://...  [default: $WINDOWFIT_STORE, or ./windowfit.db]",
)
_FILTER_FLAGS = {"since": "--since", "until": "--until", "model": "--model", "tenant": "--tenant", "tags": "--tag"}
_FILTER_OPTIONS = (
    click.option("--since", metavar="WHEN", help="An age, such as 24h or 7d, or a time (UTC), such as 2027-01-31."),
    click.option("--until", metavar="WHEN", help="Exclude calls at or after this time."),
    click.option("--model", metavar="NAME", type=decode_argument, help="Only this model."),
    click.option("--tenant", metavar="NAME", type=decode_argument, help="Only this tenant."),
    click.option(
        "--tag", "tags", metavar="NAME=VALUE", type=decode_argument, multiple=True, help="Only this tag. Repeatable."
    ),
)
_OUTCOME_OPTIONS = (
    click.option("--stop", metavar="REASON", help="Only stop, length, tool_call, filter or other."),
    click.option("--outcome", metavar="OUTCOME", help="Only answered, refused, overflow, error or cancelled."),
    click.option("--cut", is_flag=True, help="Only calls with at least one cut."),
    click.option("--cut-section", metavar="NAME", help="Only calls with a cut in this section, such as history."),
)


def add_filter_options[F: Callable[..., Any]](command: F) -> F:
    """Add `--store` and the options that `pop_filter` reads."""
    return add_options(command, store_option, *_FILTER_OPTIONS)


def add_outcome_options[F: Callable[..., Any]](command: F) -> F:
    """Add `--stop`, `--outcome`, `--cut` and `--cut-section`."""
    return add_options(command, *_OUTCOME_OPTIONS)


def pop_filter(options: dict[str, Any]) -> insight.Filter | None:
    """Remove the filter options from `options`, and return them as a `Filter`, or None if none is set."""
    values = {name: options.pop(name) for name in _FILTER_FLAGS}
    return insight.Filter(**values) if any(values.values()) else None


def reject_filters(options: Mapping[str, Any]) -> None:
    """Raise InvalidSetting if a filter is set in `options`. This is for calculations that read no records."""
    for name, flag in _FILTER_FLAGS.items():
        if options.get(name):
            raise InvalidSetting(f"{flag} chooses records, but --input and --output replace them. Remove {flag}.")


def open_existing_store(url: str | None) -> Store:
    """Open the store at `url` without creating it, so that a mistyped path is an error."""
    from windowfit.store import Store

    return Store(url, create=False)


def resolve_store_url(store_url: str | None, config_path: str | None) -> str | None:
    """Return `store_url`, or else the `store` that the settings file gives the proxy, or else None."""
    path = resolve_config_path(config_path)
    if store_url or not path:
        return store_url
    from windowfit.proxy.settings import read_store_url

    return read_store_url(path)


def load_quotas(config_path: str | None) -> Sequence[Quota]:
    path = resolve_config_path(config_path)
    return Budget.load(path).quotas if path else ()


def load_alert_rules(config_path: str | None) -> insight.Rules:
    path = resolve_config_path(config_path)
    return insight.Rules.load(path) if path else insight.Rules()
