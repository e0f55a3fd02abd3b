"""Sends quota thresholds and alerts to a webhook, as `{"text": ...}`, which is the body that Slack accepts."""

import html
import json
import logging
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.client import HTTPException
from typing import Any, NamedTuple

from windowfit.errors import InvalidSetting
from windowfit.insight.alerting import Rules, alerts
from windowfit.insight.quota_usage import get_quota_usage
from windowfit.quotas import Quota
from windowfit.store import notifications
from windowfit.store.errors import StoreError
from windowfit.store.notifications import Notification
from windowfit.store.store import Store

logger = logging.getLogger("windowfit.alerts")

_POLL_SECONDS = 3
_ALERT_INTERVAL_SECONDS = 60
_REQUEST_TIMEOUT_SECONDS = 10
_JOIN_TIMEOUT_SECONDS = 1
_MAX_RETRY_SECONDS = 3600
_DEDUPLICATION_TIME = timedelta(days=2)
"""How long an event stays known after it ends. It exceeds the interval of a daily cron job."""
_PREVIOUS_PERIOD_GRACE_TIME = timedelta(minutes=15)
"""How long a period is still checked after its end, for the usage that was settled in its last moments."""


class DeliveryResult(NamedTuple):
    sent_count: int
    failure: str | None
    """Why a message was not delivered. It stays queued. The text never contains the webhook's URL."""


class _Failure(NamedTuple):
    description: str
    retry_after_seconds: int = 0


def send_notifications(store: Store, rules: Rules, quotas: Sequence[Quota] = ()) -> DeliveryResult:
    """Send each alert and quota threshold that no process has sent to `rules.webhook`, and retry earlier failures."""
    if not rules.webhook:
        raise InvalidSetting("There is no webhook to notify. Set `webhook` under [alerts] in the settings file.")
    return _notify_webhook(store, rules.webhook, quotas, alerts(store, rules=rules))


@contextmanager
def run_notifier(store: Store, rules: Rules | None, quotas: Sequence[Quota]) -> Iterator[None]:
    """Send notifications from a background thread while the block runs, if `rules` has a webhook."""
    if not (rules and rules.webhook):
        yield
        return
    stop_event = threading.Event()
    arguments = (store, rules, rules.webhook, quotas, stop_event)
    thread = threading.Thread(target=_run_loop, args=arguments, name="windowfit-alerts", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(_JOIN_TIMEOUT_SECONDS)


def _run_loop(store: Store, rules: Rules, url: str, quotas: Sequence[Quota], stop_event: threading.Event) -> None:
    while not stop_event.wait(_POLL_SECONDS):
        try:
            is_alert_check_due = notifications.claim_task(store.database, "alerts", _ALERT_INTERVAL_SECONDS)
            fired_alerts = alerts(store, rules=rules) if is_alert_check_due else []
            if failure := _notify_webhook(store, url, quotas, fired_alerts).failure:
                logger.warning("%s The notification will be retried.", failure)
        except StoreError:  # The record writer reports the outage.
            continue
        except Exception:
            logger.exception("The alert check failed, and will be retried.")


def _notify_webhook(
    store: Store, url: str, quotas: Sequence[Quota], fired_alerts: Sequence[dict[str, Any]]
) -> DeliveryResult:
    messages = [message for quota in quotas for message in _iter_quota_notifications(store, quota)]
    notifications.enqueue_notifications(store.database, [*messages, *map(_build_alert_notification, fired_alerts)])
    sent_count = 0
    while message := notifications.claim_notification(store.database):
        if failure := _post_message(url, message.text):
            retry_seconds = min(max(2**message.attempt_count, failure.retry_after_seconds), _MAX_RETRY_SECONDS)
            notifications.finish_attempt(store.database, message.key, retry_seconds)
            return DeliveryResult(sent_count, failure.description)
        notifications.finish_attempt(store.database, message.key, None)
        sent_count += 1
    return DeliveryResult(sent_count, None)


def _build_alert_notification(alert: dict[str, Any]) -> Notification:
    key = json.dumps(["alert", alert["rule"], alert["subject"], alert["section"]])
    text = f"windowfit: {alert['subject']}: {alert['message']}\n{alert['advice']}"
    return Notification(key, text, datetime.now(UTC) + _DEDUPLICATION_TIME)


def _iter_quota_notifications(store: Store, quota: Quota) -> Iterator[Notification]:
    """Yield a message for the highest threshold that each counter has reached, and one if it has refused a call."""
    now = datetime.now(UTC)
    for period in sorted({quota.get_period(now - _PREVIOUS_PERIOD_GRACE_TIME), quota.get_period(now)}):
        for entry in get_quota_usage(store, [quota], time=period.start, min_share=min(quota.thresholds, default=1)):
            events = {}
            if reached_shares := [share for share in quota.thresholds if entry["share"] >= share]:
                events[str(max(reached_shares))] = f"has reached {100 * max(reached_shares):g}%"
            if entry["refusals"]:
                events["refusal"] = "has refused a call"
            for event, description in events.items():
                key = json.dumps(["quota", quota.key, entry["value"], period.end, entry["limit"], event], default=str)
                text = f"windowfit: The {quota.format_name(entry['value'] or '')} {description}. "
                yield Notification(key, text + _describe_usage(quota, entry), period.end + _DEDUPLICATION_TIME)


def _describe_usage(quota: Quota, entry: dict[str, Any]) -> str:
    text = f"It has used {quota.format_amount(entry['used'])} of {quota.format_amount(entry['limit'])}"
    text += f", and resets at {entry['reset_time']:%Y-%m-%d %H:%M} UTC."
    if entry["exhaustion_time"]:
        text += f" At this rate it is spent at {entry['exhaustion_time']:%Y-%m-%d %H:%M} UTC."
    return text


class _RedirectRejector(urllib.request.HTTPRedirectHandler):
    """urllib follows a redirect with a GET, which would report success without delivering the message."""

    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def _post_message(url: str, text: str) -> _Failure | None:
    # Clients choose tags and model names, and Slack reads <...> as a link or a mention.
    body = json.dumps({"text": html.escape(text, quote=False)}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json", "User-Agent": "windowfit"})
    try:
        urllib.request.build_opener(_RedirectRejector).open(request, timeout=_REQUEST_TIMEOUT_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        retry_after = error.headers.get("Retry-After", "")
        return _Failure(f"The webhook answered {error.code}.", int(retry_after) if retry_after.isdecimal() else 0)
    except (OSError, HTTPException, ValueError) as error:
        return _Failure(f"The webhook cannot be reached ({type(getattr(error, 'reason', error)).__name__}).")
    return None
