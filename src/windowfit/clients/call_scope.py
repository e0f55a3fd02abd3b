"""`call`, which passes fit options to a wrapped client and returns its report. SDK methods have no way to do either."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from windowfit.budget import Budget
from windowfit.calls import CallOptions
from windowfit.calls.overrides import apply_overrides, validate_tags
from windowfit.calls.record import Record
from windowfit.errors import InvalidSetting
from windowfit.options import FitOptions

if TYPE_CHECKING:
    from windowfit.calls import LiveCall
    from windowfit.fitting.report import Fitted, Report
    from windowfit.lore import Lore

_ITERABLE_OPTIONS = tuple(option.name for option in fields(FitOptions) if option.default == ())


@dataclass
class CallScope:
    """A `with call(...)` block. Its properties describe the block's latest request, and are None before the first."""

    _arguments: Mapping[str, Any] = field(repr=False)
    _parent: CallScope | None = field(repr=False)
    _latest_call: LiveCall | None = field(default=None, repr=False)

    @property
    def id(self) -> str | None:
        """The id of the request's record in the store."""
        return self._latest_call.id if self._latest_call else None

    @property
    def report(self) -> Report | None:
        """The sizes and cuts of the request."""
        return self._latest_call.report if self._latest_call else None

    @property
    def fitted(self) -> Fitted | None:
        """The request as it was sent, with its lore and summary."""
        return self._latest_call.fitted if self._latest_call else None

    @property
    def record(self) -> Record | None:
        """Usage, cost, stop reason and timing, once the reply has ended."""
        return self._latest_call.record if self._latest_call else None

    def resolve_options(self, options: CallOptions) -> CallOptions:
        """Return `options` with the arguments of the enclosing blocks applied, and then those of this block."""
        if self._parent:
            options = self._parent.resolve_options(options)
        return apply_arguments(options, self._arguments)

    def set_latest_call(self, live_call: LiveCall) -> None:
        """Make `live_call` the latest request of this block and of the enclosing blocks."""
        self._latest_call = live_call
        if self._parent:
            self._parent.set_latest_call(live_call)


CURRENT_SCOPE: ContextVar[CallScope | None] = ContextVar("windowfit.call", default=None)


@contextmanager
def call(
    *,
    documents: Iterable[Any] | None = None,
    examples: Iterable[Any] | None = None,
    facts: Iterable[str] | Mapping[str, Any] | None = None,
    keep: Iterable[int] | Callable[[Any], bool] | None = None,
    lore: Lore | None = None,
    summarize: Callable[..., Any] | str | None = None,
    rank: Any = None,
    tier: str | int | None = None,
    budget: Budget | None = None,
    tenant: str | None = None,
    tags: Mapping[str, str] | None = None,
    progress: Callable[[int, int, str], object] | None = None,
) -> Iterator[CallScope]:
    """Apply these options of `fit` and `wrap` to each request that a wrapped client makes inside the block.

    An omitted argument comes from the enclosing block, and then from `wrap`. `tags` are merged. `tier` sets
    `Budget.output`. In a staged call, `progress` receives the completed steps, the total steps and a description.
    """
    arguments = _consume_iterators(locals())  # This must stay the first statement: the locals are the parameters.
    # Raises for an invalid argument here instead of on the first request. Only a client's budget defines tier names.
    apply_arguments(CallOptions(), arguments | {"tier": None} if isinstance(tier, str) else arguments)
    parent = CURRENT_SCOPE.get()
    scope = CallScope(arguments, parent)
    CURRENT_SCOPE.set(scope)
    try:
        yield scope
    finally:
        CURRENT_SCOPE.set(parent)  # `reset` fails in a generator that another thread or task resumes.


def _consume_iterators(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return `arguments` with iterators read into tuples, so that every request of a block sees their items."""
    iterables: dict[str, Any] = {name: arguments[name] for name in _ITERABLE_OPTIONS if arguments.get(name) is not None}
    fit_options = FitOptions(**iterables)
    return {**arguments, **{name: getattr(fit_options, name) for name in iterables}}


def apply_arguments(options: CallOptions, arguments: Mapping[str, Any]) -> CallOptions:
    """Return `options` with those `arguments` of `wrap` or `call` applied that are not None."""
    overrides = {name: value for name, value in arguments.items() if value is not None}
    budget = overrides.pop("budget", options.budget)
    if not isinstance(budget, Budget):
        raise InvalidSetting(f"budget must be a Budget, such as Budget(max_input=8000); got {type(budget).__name__}.")
    if options.budget.quotas and budget is not options.budget:  # A block's budget adds quotas, and removes none.
        quotas = {quota.key: quota for quota in (*budget.quotas, *options.budget.quotas)}
        budget = replace(budget, quotas=tuple(quotas.values()))
    if "tier" in overrides:
        budget = apply_overrides(budget, {"output": overrides.pop("tier")})
    # `summarize` is a model name or a function, and each replaces the other.
    summary_model = options.summary_model
    if isinstance(overrides.get("summarize"), str):
        summary_model = overrides["summarize"]
        overrides["summarize"] = None
    elif "summarize" in overrides:
        summary_model = None
    tenant = str(overrides.pop("tenant", options.tenant))
    tags = {**options.tags, **validate_tags(overrides.pop("tags", {}))}
    progress = overrides.pop("progress", options.progress)
    return replace(
        options,
        budget=budget,
        fit_options=replace(options.fit_options, **overrides),
        tenant=tenant,
        tags=tags,
        summary_model=summary_model,
        progress=progress,
    )
