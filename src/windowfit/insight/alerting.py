"""Alert rules that detect a budget that no longer suits its traffic, and recommend a change."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import sqlalchemy as sa

from windowfit import validation
from windowfit.errors import InvalidSetting
from windowfit.insight.statistics import stats
from windowfit.store.filters import TAG_PREFIX, Filter, build_dimension_column
from windowfit.store.schema import calls, scores
from windowfit.store.store import Store
from windowfit.store.timestamps import MICROSECONDS_PER_DAY, TimeRange

_ALL_CALLS_SUBJECT = "all calls"
_BASELINE_MICROSECONDS = 7 * MICROSECONDS_PER_DAY
_MIN_DROP_STANDARD_ERRORS = 2.33  # a one-sided test with a false positive rate of 1%
_WEBHOOK_PATTERN = re.compile(r"https?://[^\s/?#@]+([/?]\S*)?", re.IGNORECASE)

_CUT_ADVICE = {
    "documents": "Improve retrieval: pass fewer, better ranked documents. If all are needed, raise sections.documents.",
    "history": "Add a summariser, so that what leaves the history is not forgotten, or raise max_input.",
    "tool_results": "Have tools return less, by paging or filtering, or raise sections.tool_results.",
    "tools": "Offer fewer tools for each task, shorten their descriptions, or raise sections.tools.",
    "lore": "Narrow the entries' keys or shorten them, or raise the lorebook's token budget.",
    "examples": "Pass fewer or shorter examples, or raise sections.examples.",
    "output": "Ask for a smaller output limit, or use a model with a larger window.",
    "model": "Ask for the fallback model from the start, or shorten the instructions and the question.",
}
_NON_INPUT_CUT_DESCRIPTIONS = {
    "output": "calls had their output limit lowered",
    "model": "calls went to a fallback model",
}


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Alert thresholds from 0 to 1. A rule fires above its threshold if the sample is large enough; 1 disables it."""

    length_rate: float = 0.05
    overflow_rate: float = 0.01
    refusal_rate: float = 0.01
    cut_rate: float = 0.3
    expansion_rate: float = 0.1
    quality_drop: float = 0.05
    min_calls: int = 50
    min_scores: int = 30
    tag: str = "task"
    """Rules are evaluated for each value of this tag, and for each model."""
    webhook: str | None = field(default=None, repr=False)
    """The URL that receives alerts and quota thresholds. It is a secret, so no message or log has it."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name == "webhook":
                _validate_webhook(value)
                continue
            if name == "tag":
                is_valid = isinstance(value, str) and value != ""
                expected = "the name of a tag"
            elif name.startswith("min_"):
                is_valid = type(value) is int and value >= 1
                expected = "an integer of 1 or more"
            else:
                is_valid = type(value) in (int, float) and 0 <= value <= 1
                expected = "a fraction from 0 to 1, such as 0.05"
            if not is_valid:
                raise InvalidSetting(f"alerts.{name} must be {expected}; got {value!r}.")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Rules:
        """Return the rules in the `[alerts]` table of the settings file at `path`."""
        table = {name.lower(): value for name, value in validation.read_toml(path).items()}.get("alerts", {})
        return cls(**validation.validate_table("alerts", table, [setting.name for setting in fields(cls)]))


def _validate_webhook(url: object) -> None:
    if url is not None and not (isinstance(url, str) and url.isascii() and _WEBHOOK_PATTERN.fullmatch(url)):
        raise InvalidSetting(
            "alerts.webhook must be an http:// or https:// URL in ASCII, without spaces or a user name, "
            "such as https://hooks.slack.com/services/T0/B0/TOKEN."
        )


type _RuleKey = tuple[str, str | None]
"""The name of a rule, and the section if it is the `cut` rule."""


@dataclass(frozen=True, slots=True, kw_only=True)
class _RateCheck:
    """One rate rule, applied to one group of calls."""

    rule: str
    section: str | None = None
    event_count: int
    sample_size: int
    threshold: float
    description: str
    advice: str

    @property
    def key(self) -> _RuleKey:
        return self.rule, self.section

    def is_triggered(self, rules: Rules, reported_count: int = 0) -> bool:
        """Return whether the rate exceeds the threshold without the `reported_count` events of other alerts."""
        if self.sample_size < rules.min_calls:
            return False
        return (self.event_count - reported_count) / self.sample_size > self.threshold

    def build_alert(self, subject: str) -> dict[str, Any]:
        rate = self.event_count / self.sample_size
        return {
            "rule": self.rule,
            "subject": subject,
            "section": self.section,
            "value": rate,
            "threshold": self.threshold,
            "sample": self.sample_size,
            "message": f"{self.event_count:,} of {self.sample_size:,} {self.description} ({rate:.1%}).",
            "advice": self.advice,
        }


def alerts(store: Store, where: Filter | None = None, rules: Rules | None = None) -> list[dict[str, Any]]:
    """Return an alert for each rule that fires. If `where` has no `since`, evaluate the last 24 hours."""
    rules = rules or Rules()
    where = (where or Filter()).with_default_range(days=1)
    task_grouping = TAG_PREFIX + rules.tag
    overall_stats = stats(store, where, by=(task_grouping, "model"), percentiles=())
    task_groups, model_groups = overall_stats["by"].values()
    fired_alerts = list(_iter_quality_alerts(store, where, rules))

    # An event is reported once. Those in a task's alert do not count for their model, and neither count for all calls.
    reported_by_model: defaultdict[_RuleKey, Counter[str]] = defaultdict(Counter)
    for task_stats in task_groups:
        task = task_stats["key"]
        triggered = [check for check in _iter_rate_checks(task_stats, rules) if check.is_triggered(rules)]
        if not (task and triggered):
            continue
        fired_alerts += [check.build_alert(f"{rules.tag}={task}") for check in triggered]
        triggered_keys = {check.key for check in triggered}
        task_filter = replace(where, tags={**where.tags, rules.tag: task})
        for model_stats in stats(store, task_filter, by="model", percentiles=())["by"]["model"]:
            for check in _iter_rate_checks(model_stats, rules):
                if check.key in triggered_keys:
                    reported_by_model[check.key][model_stats["key"]] += check.event_count
    for model_stats in model_groups:
        model = model_stats["key"]
        for check in _iter_rate_checks(model_stats, rules):
            if model and check.is_triggered(rules, reported_by_model[check.key][model]):
                fired_alerts.append(check.build_alert(model))
                reported_by_model[check.key][model] = check.event_count
    for check in _iter_rate_checks(overall_stats, rules):
        if check.is_triggered(rules, reported_by_model[check.key].total()):
            fired_alerts.append(check.build_alert(_ALL_CALLS_SUBJECT))
    return fired_alerts


def describe_small_sample(store: Store, where: Filter | None = None, rules: Rules | None = None) -> str | None:
    """Return a sentence if `alerts` has too few calls to evaluate any rate rule, or else None."""
    min_calls = (rules or Rules()).min_calls
    call_count = stats(store, (where or Filter()).with_default_range(days=1), percentiles=())["requests"]
    if call_count >= min_calls:
        return None
    return f"Too few calls to evaluate the rules: {call_count:,}, and `min_calls` is {min_calls:,}."


def _iter_rate_checks(group_stats: dict[str, Any], rules: Rules) -> Iterator[_RateCheck]:
    request_count = group_stats["requests"]
    yield _RateCheck(
        rule="length",
        event_count=group_stats["stops"]["length"],
        sample_size=sum(group_stats["stops"].values()),
        threshold=rules.length_rate,
        description="replies were cut off at their output limit",
        advice="Use a larger output tier or limit; `windowfit advice` proposes one. Or ask for shorter answers.",
    )
    yield _RateCheck(
        rule="overflow",
        event_count=group_stats["overflowed"],
        sample_size=request_count,
        threshold=rules.overflow_rate,
        description="calls were too long for the provider",
        advice="The real window is smaller, or the count too low. "
        "Set window and tokenizer for this model, or raise margin.",
    )
    yield _RateCheck(
        rule="silent_cut",
        event_count=group_stats["silently_cut"],
        sample_size=request_count,
        threshold=rules.overflow_rate,
        description="prompts were cut by the server without an error",
        advice="Set window to the server's real context length, or give the server a longer one.",
    )
    yield _RateCheck(
        rule="refused",
        event_count=group_stats["outcomes"]["refused"],
        sample_size=request_count,
        threshold=rules.refusal_rate,
        description="calls were refused before they were sent",
        advice="Shorten the instructions or the question, raise max_input, add fallback_models, "
        'or set overflow = "stages". `windowfit quotas` shows whether a quota refused them.',
    )
    yield _RateCheck(
        rule="expansion",
        event_count=group_stats["expanded_calls"],
        sample_size=request_count,
        threshold=rules.expansion_rate,
        description="calls fetched text that had been cut",
        advice="The budget is too tight, and each expansion costs another request. Raise max_input, "
        "or the max of the section that is cut most.",
    )
    for section, cut_stats in group_stats["cuts"].items():
        yield _RateCheck(
            rule="cut",
            section=section,
            event_count=cut_stats["calls"],
            sample_size=request_count,
            threshold=rules.cut_rate,
            description=_NON_INPUT_CUT_DESCRIPTIONS.get(section, f"calls had their {section.replace('_', ' ')} cut"),
            advice=_CUT_ADVICE.get(section, "Send less of it, or raise max_input."),
        )


class _ScoreSample(NamedTuple):
    size: int
    mean: float
    mean_square: float

    @property
    def variance_of_mean(self) -> float:
        return max(0, self.mean_square - self.mean**2) / max(1, self.size - 1)


def _iter_quality_alerts(store: Store, where: Filter, rules: Rules) -> Iterator[dict[str, Any]]:
    """Compare mean scores with those of the preceding week. Compare each task separately, as their mix can change."""
    time_range = where.time_range
    baseline_range = TimeRange(time_range.since - _BASELINE_MICROSECONDS, time_range.since)
    key_columns = [build_dimension_column(store.database, TAG_PREFIX + rules.tag).label("task"), scores.c.name]
    query: Any = (
        sa.select(
            *key_columns, sa.func.count(), sa.func.avg(scores.c.value), sa.func.avg(scores.c.value * scores.c.value)
        )
        .join_from(scores, calls, scores.c.call_id == calls.c.id)
        .group_by(*key_columns)
        .having(sa.func.count() >= rules.min_scores)
    )
    with store.database.begin_read() as connection:

        def read_samples(sample_range: TimeRange) -> dict[tuple[str, str], _ScoreSample]:
            rows = connection.execute(query.where(where.build_condition(store.database, sample_range)))
            return {(task, score_name): _ScoreSample(*values) for task, score_name, *values in rows}

        recent_samples = read_samples(time_range)
        baseline_samples = read_samples(baseline_range) if recent_samples else {}
    for task, score_name in sorted(recent_samples.keys() & baseline_samples.keys()):
        recent = recent_samples[task, score_name]
        baseline = baseline_samples[task, score_name]
        standard_error = math.sqrt(recent.variance_of_mean + baseline.variance_of_mean)
        drop = baseline.mean - recent.mean
        relative_drop = min(1, drop / abs(baseline.mean)) if baseline.mean else float(recent.mean < 0)
        if relative_drop > rules.quality_drop and drop > _MIN_DROP_STANDARD_ERRORS * standard_error:
            yield {
                "rule": "quality",
                "subject": f"{rules.tag}={task}" if task else f"calls with no {rules.tag}",
                "section": None,
                "value": relative_drop,
                "threshold": rules.quality_drop,
                "sample": recent.size,
                "message": f"The mean {score_name} score fell from {baseline.mean:.3g} in the week before "
                f"to {recent.mean:.3g}.",
                "advice": "Compare cuts and models with `windowfit stats --by day`. If more is being cut, improve "
                "retrieval, add a summariser or raise the budget; `windowfit curve` shows how far.",
            }
