"""The endpoints of the Overview, Calls and Planning pages. `insight` computes all of their results."""

import asyncio
import codecs
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field

from windowfit import insight
from windowfit.budget import Budget
from windowfit.dashboard.endpoints import Form, create_json_handler, parse_form
from windowfit.dashboard.snippets import build_store_snippets
from windowfit.errors import InvalidInput
from windowfit.insight.alerting import describe_small_sample
from windowfit.prices import DEFAULT_CURRENCY
from windowfit.store import Store

_MAX_NUMBER = 10**12
_MAX_ENTRIES_PER_QUOTA = 10
_MAX_GROUPS = 20
_PERCENTILE_MEASURES = ("input_size", "output_size", "window_use", "first_token", "latency")

_Count = Annotated[int, Field(ge=0, le=_MAX_NUMBER)]
_Quantity = Annotated[float, Field(ge=0, le=_MAX_NUMBER)]


class FilterForm(Form):
    since: str | None = None
    model: str | None = None
    tag: str | None = None
    tenant: str | None = None

    def to_filter(self) -> insight.Filter:
        since = None if self.since == "all" else self.since
        return insight.Filter(since=since, model=self.model, tenant=self.tenant, tags=[self.tag] if self.tag else [])

    def to_arguments(self) -> dict[str, Any]:
        """Return the fields that a subclass adds, as keyword arguments for `insight`."""
        return self.model_dump(exclude=set(FilterForm.model_fields))


class StatsForm(FilterForm):
    period: Literal["hour", "day", "week", "month"] = "day"
    group: str | None = None


class CallFilterForm(FilterForm):
    stop: str | None = None
    outcome: str | None = None
    cut: bool = False
    cut_section: str | None = None


class CallListForm(CallFilterForm):
    cursor: str | None = None


class CallIdForm(Form):
    id: str


class ExportForm(CallFilterForm):
    format: Literal["csv", "jsonl"] = "csv"


class ForecastForm(FilterForm):
    calls: _Count | None = None
    input_price: str | None = None
    output_price: str | None = None
    currency: str = DEFAULT_CURRENCY
    new_input: _Count | None = None
    new_output: _Count | None = None

    def to_arguments(self) -> dict[str, Any]:
        if (self.input_price is None) != (self.output_price is None):
            raise InvalidInput("Give both input_price and output_price, or neither.")
        arguments = super().to_arguments()
        prices = arguments.pop("input_price"), arguments.pop("output_price"), arguments.pop("currency")
        return arguments | {"prices": None if self.input_price is None else prices}


class ManualForecastForm(ForecastForm):
    calls: _Count
    input: _Count
    output: _Count


class CapacityForm(FilterForm):
    per_minute: _Quantity | None = None
    kv_tokens: _Count | None = None


class ManualCapacityForm(CapacityForm):
    per_minute: _Quantity
    input: _Count
    output: _Count
    latency: _Quantity


def build_routes(store: Store | None, budget: Budget, rules: insight.Rules | None) -> list[web.RouteDef]:
    """Return the routes. If `store` is None, return only those that need no records."""
    manual_routes = [
        _build_route("forecast/typed", ManualForecastForm, lambda form: insight.forecast(**form.to_arguments())),
        _build_route("capacity/typed", ManualCapacityForm, lambda form: insight.capacity(**form.to_arguments())),
    ]
    if store is None:
        return [*manual_routes, _build_route("choices", Form, lambda _: {"last": None})]
    task_tag = (rules or insight.Rules()).tag
    return [
        *manual_routes,
        _build_route("choices", Form, lambda _: insight.choices(store) | {"snippets": build_store_snippets(store)}),
        _build_route("quotas", Form, lambda _: _list_quota_usage(store, budget)),
        _build_route("stats", StatsForm, partial(_compute_stats, store)),
        _build_route("alerts", FilterForm, lambda form: insight.alerts(store, form.to_filter(), rules)),
        _build_route("alerts/sample", FilterForm, lambda form: describe_small_sample(store, form.to_filter(), rules)),
        _build_route("advice", FilterForm, lambda form: insight.advice(store, form.to_filter(), task_tag)),
        _build_route("calls", CallListForm, lambda form: insight.calls(store, form.to_filter(), **form.to_arguments())),
        _build_route("call", CallIdForm, lambda form: insight.call(store, form.id)),
        _build_route("forecast/records", ForecastForm, partial(_compute_forecast, store, budget)),
        _build_route("capacity/records", CapacityForm, partial(_compute_capacity, store)),
        web.get("/api/export", partial(_stream_export, store), allow_head=False),
    ]


def _build_route[F: Form](endpoint: str, form_class: type[F], compute_result: Callable[[F], Any]) -> web.RouteDef:
    return web.get(f"/api/{endpoint}", create_json_handler(form_class, compute_result))


def _compute_stats(store: Store, form: StatsForm) -> dict[str, Any]:
    groupings = [form.period, "model"]
    if form.group:
        groupings.append(f"tag:{form.group}")
    call_filter = form.to_filter()
    stats = insight.stats(store, call_filter, groupings, percentiles=_PERCENTILE_MEASURES, max_groups=_MAX_GROUPS)
    return stats | {"since": call_filter.since, "now": datetime.now(UTC)}


def _list_quota_usage(store: Store, budget: Budget) -> list[dict[str, Any]]:
    """Return the fullest entries of each quota, and their number. A quota has one for each tenant or tag value."""
    entries_by_quota = (insight.get_quota_usage(store, [quota]) for quota in budget.quotas)
    return [{"entries": entries[:_MAX_ENTRIES_PER_QUOTA], "count": len(entries)} for entries in entries_by_quota]


def _compute_forecast(store: Store, budget: Budget, form: ForecastForm) -> dict[str, Any]:
    arguments = form.to_arguments()
    prices = arguments.pop("prices") or budget
    return insight.forecast_from(store, form.to_filter(), prices=prices, **arguments)


def _compute_capacity(store: Store, form: CapacityForm) -> dict[str, Any]:
    return insight.capacity_from(store, form.to_filter(), **form.to_arguments())


async def _stream_export(store: Store, request: web.Request) -> web.StreamResponse:
    form = parse_form(ExportForm, dict(request.query))
    chunks = insight.export(store, form.to_filter(), **form.to_arguments())
    response = web.StreamResponse(headers={"Content-Disposition": f'attachment; filename="calls.{form.format}"'})
    response.content_type = "text/csv" if form.format == "csv" else "application/jsonl"
    response.charset = "utf-8"
    # The first chunk is read before the status is sent, so that a failed query gives an error status.
    chunk = await asyncio.to_thread(next, chunks, None)
    await response.prepare(request)
    try:
        if form.format == "csv":  # Excel reads a CSV file as UTF-8 only if it has a byte-order mark.
            await response.write(codecs.BOM_UTF8)
        while chunk is not None:
            await response.write(chunk.encode(errors="replace"))
            chunk = await asyncio.to_thread(next, chunks, None)
    except ConnectionError:  # The client cancelled the download.
        pass
    except Exception:
        if request.transport:  # Abort the connection, because a response that ended normally would look complete.
            request.transport.close()
        raise
    return response
