"""`windowfit alerts`: evaluate the alert rules, for cron jobs and CI."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from windowfit import insight
from windowfit.cli.errors import EXIT_CHECK_FAILED, create_usage_error
from windowfit.cli.formatting import print_insight_json
from windowfit.cli.options import json_option, omit_unset_options
from windowfit.cli.store_options import (
    add_filter_options,
    load_alert_rules,
    load_quotas,
    open_existing_store,
    pop_filter,
    resolve_store_url,
)
from windowfit.cli.terminal import print_text
from windowfit.errors import WindowfitError


@click.command("alerts")
@add_filter_options
@click.option("--length-rate", type=float, metavar="RATIO", help="Replies cut at their limit.  [default: 0.05]")
@click.option("--overflow-rate", type=float, metavar="RATIO", help="Calls too long for the provider.  [default: 0.01]")
@click.option("--refusal-rate", type=float, metavar="RATIO", help="Calls refused before sending.  [default: 0.01]")
@click.option("--cut-rate", type=float, metavar="RATIO", help="Calls with one section cut.  [default: 0.3]")
@click.option("--expansion-rate", type=float, metavar="RATIO", help="Calls that fetched cut text.  [default: 0.1]")
@click.option("--quality-drop", type=float, metavar="RATIO", help="The decrease of a mean score.  [default: 0.05]")
@click.option("--min-calls", type=int, metavar="N", help="The minimum sample of calls.  [default: 50]")
@click.option("--min-scores", type=int, metavar="N", help="The minimum sample of scores.  [default: 30]")
@click.option("--config", metavar="FILE", envvar="WINDOWFIT_CONFIG", help="A settings file with an [alerts] table.")
@click.option("--prometheus", is_flag=True, help="Print alert rules for Prometheus instead.")
@click.option("--notify", is_flag=True, help="Send new alerts and quota thresholds to the webhook instead.")
@json_option
def command(
    store_url: str | None, config: str | None, prometheus: bool, notify: bool, as_json: bool, **options: Any
) -> None:
    """Check the alert rules over 24 hours, and exit with 1 if any fires."""
    if prometheus:
        click.echo(Path(insight.__file__).with_name("prometheus.yml").read_bytes(), nl=False)
        return
    call_filter = pop_filter(options)
    rules = replace(load_alert_rules(config), **omit_unset_options(options))
    if notify:
        if call_filter or as_json:
            raise create_usage_error("--notify checks all calls of the last 24 hours. Remove the filters and --json.")
        _send_notifications(store_url, config, rules)
        return
    with open_existing_store(store_url) as store:
        from windowfit.insight.alerting import describe_small_sample

        alerts = insight.alerts(store, call_filter, rules)
        sample_warning = describe_small_sample(store, call_filter, rules)
    if as_json:
        print_insight_json({"alerts": alerts})
    elif alerts:
        print_text("\n\n".join(f"{alert['subject']}: {alert['message']}\n  {alert['advice']}" for alert in alerts))
    else:
        print_text(f"No alerts. {sample_warning}" if sample_warning else "No alerts.")
    if alerts:
        raise click.exceptions.Exit(EXIT_CHECK_FAILED)


def _send_notifications(store_url: str | None, config: str | None, rules: insight.Rules) -> None:
    with open_existing_store(resolve_store_url(store_url, config)) as store:
        result = insight.send_notifications(store, rules, load_quotas(config))
    print_text(f"Notifications sent: {result.sent_count:,}.")
    if result.failure:
        raise WindowfitError(f"{result.failure} Check alerts.webhook. The next run retries.")
