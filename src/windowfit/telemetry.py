"""Exports each call to the application's monitoring, as Prometheus metrics and as an OpenTelemetry span."""

import sys
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

from windowfit import catalog
from windowfit.calls.record import Record
from windowfit.errors import require_extra
from windowfit.formats import DEFAULT_FORMAT, get_format

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

# Clients choose the model name, and each label value uses memory for the lifetime of the process.
_MAX_MODEL_LABELS = 100
_MAX_MODEL_LABEL_LENGTH = 100
_DURATION_BUCKETS_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320)
_RATIO_BUCKETS = (0.1, 0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 1)
_NANOSECONDS_PER_SECOND = 1e9
# The values of `gen_ai.provider.name` for hosts that serve another vendor's wire format.
_PROVIDER_NAMES_BY_HOST_SUFFIX = {
    ".amazonaws.com": "aws.bedrock",
    ".api.aws": "aws.bedrock",
    ".openai.azure.com": "azure.ai.openai",
    ".azure.com": "azure.ai.inference",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "generativelanguage.googleapis.com": "gcp.gemini",
    ".anthropic.com": "anthropic",
    ".cohere.ai": "cohere",
    ".deepseek.com": "deepseek",
    ".groq.com": "groq",
    ".mistral.ai": "mistral_ai",
    ".perplexity.ai": "perplexity",
    ".x.ai": "x_ai",
}
_PROVIDER_NAMES_BY_CATALOG_PROVIDER = {"bedrock": "aws.bedrock", "vertex": "gcp.vertex_ai", "azure": "azure.ai.openai"}


class RecordQueue(Protocol):
    """The queue counters of a record sink, such as `Store`."""

    @property
    def pending(self) -> int:
        """The number of queued records."""

    @property
    def lost(self) -> int:
        """The number of dropped records."""


class Metrics:
    """The `windowfit_*` metrics in one Prometheus registry. Add a store to `stores` to export its queue counters."""

    def __init__(self, registry: CollectorRegistry) -> None:
        from prometheus_client import Counter, Histogram

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"windowfit_{name}", description, ["model", *labels], registry=registry)

        def create_histogram(name: str, description: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"windowfit_{name}", description, ["model"], registry=registry, buckets=buckets)

        self.stores: set[RecordQueue] = set()
        self._model_labels: set[str] = set()
        self._calls = create_counter("calls", "Calls, by how they ended.", "api", "outcome")
        self._stops = create_counter("stops", "Replies, by why they stopped.", "stop")
        self._cut_calls = create_counter("cut_calls", "Calls in which a section was cut.", "section")
        self._cut_tokens = create_counter("cut_tokens", "Tokens that were cut.", "section")
        self._tokens = create_counter("tokens", "Tokens that the provider reported.", "kind")
        self._cost = create_counter("cost", "The cost of the calls whose prices are known.", "currency")
        self._overflows = create_counter("overflows", "Attempts that the provider rejected as too long.")
        self._retries = create_counter("retries", "Attempts after the first one.")
        self._silent_cuts = create_counter("silent_cuts", "Calls whose prompt the server cut without an error.")
        self._unfitted = create_counter("unfitted", "Calls that were forwarded without fitting.")
        self._latency = create_histogram("latency_seconds", "Time until the reply ended.", _DURATION_BUCKETS_SECONDS)
        self._first_token = create_histogram(
            "first_token_seconds", "Time until a stream's first content.", _DURATION_BUCKETS_SECONDS
        )
        self._window_use = create_histogram(
            "window_use_ratio", "The fraction of the window used by the input and the output reserve.", _RATIO_BUCKETS
        )
        registry.register(self)

    def observe_record(self, record: Record) -> None:
        """Update all metrics with a finished call."""
        model = self._get_model_label(record)
        self._calls.labels(model, record.api, record.outcome).inc()
        if record.stop:
            self._stops.labels(model, record.stop).inc()
        for section in {cut.section for cut in record.cuts}:
            cut_tokens = sum(max(cut.before - cut.after, 0) for cut in record.cuts if cut.section == section)
            self._cut_calls.labels(model, section).inc()
            self._cut_tokens.labels(model, section).inc(cut_tokens)
        usage = {"input": record.input_tokens, "cached": record.cached_tokens, "output": record.output_tokens}
        for kind, token_count in usage.items():
            if token_count and token_count > 0:
                self._tokens.labels(model, kind).inc(token_count)
        if record.cost is not None:
            self._cost.labels(model, record.currency).inc(max(float(record.cost), 0))
        for counter, amount in (
            (self._overflows, record.overflows),
            (self._retries, record.retries),
            (self._silent_cuts, record.silently_cut),
            (self._unfitted, not record.fitted),
        ):
            # Increment by 0 too: Prometheus detects no increase in a series whose first sample is 1.
            counter.labels(model).inc(max(float(amount or 0), 0))
        for histogram, value in (
            (self._latency, record.latency),
            (self._first_token, record.first_token),
            (self._window_use, _compute_window_use(record)),
        ):
            if value is not None:
                histogram.labels(model).observe(value)

    def collect(self) -> Iterator[Any]:
        """Yield the queue metrics of `stores`. prometheus_client calls this on each scrape."""
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        stores = list(self.stores)
        lost_count = sum(store.lost for store in stores)
        pending_count = sum(store.pending for store in stores)
        yield CounterMetricFamily("windowfit_lost_records", "Records that the store dropped.", lost_count)
        yield GaugeMetricFamily("windowfit_pending_records", "Records that are queued for writing.", pending_count)

    def _get_model_label(self, record: Record) -> str:
        """Return the model's label or "other". Only an answered call adds a label, so typos cannot exhaust them."""
        model = record.model[:_MAX_MODEL_LABEL_LENGTH].encode(errors="replace").decode()
        if record.outcome == "answered" and len(self._model_labels) < _MAX_MODEL_LABELS:
            self._model_labels.add(model)
        return model if model in self._model_labels else "other"


def _compute_window_use(record: Record) -> float | None:
    if not (record.estimated_input and record.window):
        return None
    return (record.estimated_input + (record.output_reserve or 0)) / record.window


@cache
def get_process_metrics() -> Metrics:
    """Return the metrics in prometheus_client's default registry, which all wrapped clients share."""
    with require_extra("serve", "metrics=True"):
        from prometheus_client import REGISTRY
    return Metrics(REGISTRY)


def _is_tracing_available() -> bool:
    """An application with a tracer has already imported OpenTelemetry. Other applications are spared the import."""
    return "opentelemetry.trace" in sys.modules


def get_parent_context(headers: Mapping[str, str]) -> Any:
    """Return the trace context for a new call: that of the current span, or else the one in `headers`.

    Return None if the application does not use OpenTelemetry.
    """
    if not _is_tracing_available():
        return None
    from opentelemetry import context, propagate, trace

    return context.get_current() if trace.get_current_span().get_span_context().is_valid else propagate.extract(headers)


def write_span(record: Record, origin: str, parent: Any) -> None:
    """Emit a `gen_ai` client span for a finished call to `origin`. Like `record`, it contains no prompt text."""
    if not _is_tracing_available():
        return
    from opentelemetry import trace

    wire_format = get_format(record.api) if record.api else DEFAULT_FORMAT
    operation = wire_format.telemetry_operation
    start_nanoseconds = int(record.time * _NANOSECONDS_PER_SECOND)
    span = trace.get_tracer("windowfit").start_span(
        f"{operation} {record.model}".strip(), context=parent, kind=trace.SpanKind.CLIENT, start_time=start_nanoseconds
    )
    if span.is_recording():
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _get_provider_name(record.model, origin) or wire_format.telemetry_provider,
            **_build_span_attributes(record, origin),
        }
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if record.outcome not in ("answered", "cancelled"):
            span.set_attribute("error.type", record.outcome)
            span.set_status(trace.StatusCode.ERROR)
    span.end(start_nanoseconds + int((record.latency or 0) * _NANOSECONDS_PER_SECOND))


def _get_provider_name(model: str, origin: str) -> str | None:
    """Return the provider that the host identifies. Behind a gateway, the name of a cloud's model can identify it."""
    hostname = urlsplit(origin).hostname or ""
    for suffix, name in _PROVIDER_NAMES_BY_HOST_SUFFIX.items():
        if hostname.endswith(suffix):
            return name
    catalog_entry = catalog.lookup(model)
    return _PROVIDER_NAMES_BY_CATALOG_PROVIDER.get(catalog_entry.provider) if catalog_entry else None


def _build_span_attributes(record: Record, origin: str) -> dict[str, Any]:
    server = urlsplit(origin)
    default_port = 443 if server.scheme == "https" else 80
    return {
        "gen_ai.request.model": record.model,
        "gen_ai.request.max_tokens": record.output_limit,
        "gen_ai.response.model": record.served_model,
        "gen_ai.response.finish_reasons": [record.stop] if record.stop else None,
        "gen_ai.response.time_to_first_chunk": record.first_token,
        "gen_ai.usage.input_tokens": record.input_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "gen_ai.usage.cache_write.input_tokens": record.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": record.reasoning_tokens,
        "server.address": server.hostname,
        "server.port": server.port or default_port,
        "windowfit.id": record.id,
        "windowfit.outcome": record.outcome,
        "windowfit.input_budget": record.input_budget,
        "windowfit.retries": record.retries,
        "windowfit.cut_sections": sorted({cut.section for cut in record.cuts}),
        **{f"windowfit.tokens.{section}": tokens for section, tokens in record.sections.items()},
        **{f"windowfit.tags.{name}": value for name, value in record.tags.items()},
    }
