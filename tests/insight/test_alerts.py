import random
import re
import time
from pathlib import Path

import numpy
import pytest
from prometheus_client import CollectorRegistry, generate_latest

from windowfit import insight
from windowfit.calls.record import Record
from windowfit.errors import InvalidSetting
from windowfit.fitting.cuts import Cut
from windowfit.telemetry import Metrics


def build_records(count, task=None, age_seconds=60, **fields):
    defaults = {"time": time.time() - age_seconds, "model": "m", "stop": "stop", "tags": {"task": task} if task else {}}
    return [Record(**defaults | fields) for _ in range(count)]


def build_cuts(section):
    return [Cut(section, "somewhere", "dropped", 100, 0, "over budget")] * 2


def get_fired_rules(store, **rules):
    return [(alert["rule"], alert["subject"]) for alert in insight.alerts(store, rules=insight.Rules(**rules))]


@pytest.mark.parametrize(
    ("fields", "threshold_percent", "rule", "advice"),
    [
        ({"stop": "length"}, 5, "length", "larger output tier"),
        ({"overflows": 2}, 1, "overflow", "tokenizer"),
        ({"silently_cut": True}, 1, "silent_cut", "real context length"),
        ({"outcome": "refused", "stop": None}, 1, "refused", "fallback_models"),
        ({"cuts": build_cuts("documents")}, 30, "cut", "retrieval"),
        ({"cuts": build_cuts("history")}, 30, "cut", "summariser"),
    ],
)
def test_rule_fires_just_above_its_threshold(store, fields, threshold_percent, rule, advice):
    store.add(build_records(100 - threshold_percent, "faq") + build_records(threshold_percent, "faq", **fields))
    assert get_fired_rules(store) == []
    store.add(build_records(1, "faq", **fields))
    [alert] = insight.alerts(store)
    assert (alert["rule"], alert["subject"], alert["value"]) == (rule, "task=faq", (threshold_percent + 1) / 101)
    assert advice in alert["advice"]


def test_small_samples_and_old_calls_do_not_fire(store):
    store.add(build_records(49, stop="length") + build_records(100, age_seconds=2 * 86_400, stop="length"))
    assert get_fired_rules(store) == []
    assert get_fired_rules(store, min_calls=49) == [("length", "m")]


def test_large_task_does_not_mask_a_small_task(store):
    store.add(build_records(2000, "chat") + build_records(50, "report", stop="length"))
    assert get_fired_rules(store) == [("length", "task=report")]


def test_events_in_small_groups_fire_for_all_calls(store):
    store.add(build_records(30, "a", model="x", stop="length") + build_records(30, "b", model="y", stop="length"))
    assert get_fired_rules(store) == [("length", "all calls")]


def test_task_alert_does_not_mask_another_model(store):
    store.add(build_records(500, "report", model="x", stop="length") + build_records(60, model="y", stop="length"))
    assert get_fired_rules(store) == [("length", "task=report"), ("length", "y")]


@pytest.mark.parametrize(("recent_pass_count", "expected"), [(30, []), (15, [("quality", "task=faq")])])
def test_quality_drop_must_be_statistically_significant(store, recent_pass_count, expected):
    baseline_records = build_records(40, "faq", age_seconds=2 * 86_400)
    for records, pass_count in ((baseline_records, 33), (build_records(40, "faq"), recent_pass_count)):
        store.add(records)
        for index, record in enumerate(records):
            store.score(record.id, index < pass_count)
    assert get_fired_rules(store) == expected


def test_rules_load_from_the_settings_file(tmp_path):
    path = tmp_path / "windowfit.toml"
    path.write_text("window = 9000\n[Alerts]\nCut-Rate = 0.5\n", "utf-8-sig")
    assert insight.Rules.load(path) == insight.Rules(cut_rate=0.5)
    path.write_text("[alerts]\nlength_rate = 5\n")
    with pytest.raises(InvalidSetting, match=r"alerts\.length_rate must be a fraction"):
        insight.Rules.load(path)


def test_advice_accounts_for_truncated_replies(store):
    rng = random.Random(0)
    full_lengths = [int(rng.lognormvariate(5.5, 0.6)) for _ in range(4000)]
    limits = [rng.choice([300, 300, 4000]) for _ in full_lengths]
    store.add(
        Record(output_tokens=min(length, limit), output_limit=limit, stop="length" if length > limit else "stop")
        for length, limit in zip(full_lengths, limits, strict=True)
    )
    [task] = insight.advice(store)
    assert task["p99"] == pytest.approx(numpy.percentile(full_lengths, 99), rel=0.08)
    assert numpy.percentile(numpy.minimum(full_lengths, limits), 99) < 0.85 * task["p99"]  # ignores truncation
    assert task["p99"] < task["proposed"] < 1.25 * task["p99"]


def test_advice_reports_an_unknown_p99(store):
    store.add(build_records(90, "long", output_tokens=300) + build_records(10, "long", stop="length", output_limit=400))
    store.add(build_records(5, "rare", output_tokens=10))
    assert [(task["p99"], task["proposed"]) for task in insight.advice(store)] == [(None, 800), (None, None)]


def test_prometheus_rules_use_existing_metrics_and_default_thresholds():
    text = Path(insight.__file__).with_name("prometheus.yml").read_text()
    rules = insight.Rules()
    registry = CollectorRegistry()
    Metrics(registry)
    metric_names = set(re.findall(r"# TYPE (\w+)", generate_latest(registry).decode()))
    assert set(re.findall(r"windowfit_\w+", text)) <= metric_names
    thresholds = [rules.length_rate, rules.overflow_rate, rules.overflow_rate, rules.refusal_rate, rules.cut_rate]
    assert re.findall(r">= (\d+)\) > ([\d.]+)", text) == [
        (str(rules.min_calls), str(threshold)) for threshold in thresholds
    ]
