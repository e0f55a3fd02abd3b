"""Analysis of call records: statistics, cost, capacity, alerts and export.

Each function returns plain dicts and lists. Money is `Decimal`, and None means unknown.
"""

from typing import TYPE_CHECKING

from windowfit.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from windowfit.insight.alerting import Rules, alerts
    from windowfit.insight.capacity_model import capacity, kv_tokens_in
    from windowfit.insight.costs import forecast
    from windowfit.insight.exporting import export
    from windowfit.insight.listing import call, calls, choices
    from windowfit.insight.output_limits import advice
    from windowfit.insight.quota_usage import get_quota_usage
    from windowfit.insight.serialization import to_json
    from windowfit.insight.statistics import stats
    from windowfit.insight.traffic import capacity_from, forecast_from
    from windowfit.insight.webhooks import send_notifications
    from windowfit.store.filters import Filter

__all__ = [
    "Filter",
    "Rules",
    "advice",
    "alerts",
    "call",
    "calls",
    "capacity",
    "capacity_from",
    "choices",
    "export",
    "forecast",
    "forecast_from",
    "get_quota_usage",
    "kv_tokens_in",
    "send_notifications",
    "stats",
    "to_json",
]

# Imported on first use, so that curves, `forecast` and `capacity` need no database library.
_EXPORTS = {
    "insight.alerting": ("Rules", "alerts"),
    "insight.costs": ("forecast",),
    "insight.statistics": ("stats",),
    "insight.listing": ("call", "calls", "choices"),
    "insight.exporting": ("export",),
    "insight.output_limits": ("advice",),
    "insight.serialization": ("to_json",),
    "insight.capacity_model": ("capacity", "kv_tokens_in"),
    "insight.traffic": ("capacity_from", "forecast_from"),
    "insight.quota_usage": ("get_quota_usage",),
    "insight.webhooks": ("send_notifications",),
    "store.filters": ("Filter",),
}


if not TYPE_CHECKING:
    __getattr__ = create_lazy_getattr(__name__, _EXPORTS, ("serve", "Reading records"))
