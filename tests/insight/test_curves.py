import json
import random
from decimal import Decimal

import numpy
import pytest

from windowfit import Budget
from windowfit.errors import InvalidInput, InvalidSetting
from windowfit.insight.curves import Answer, Case, Curve, Sweep, find_regressions, intervals, load_saved_runs
from windowfit.insight.curves.grading import has_answer, has_citation


def build_case(index, length=0, **fields):
    """Return a case whose evidence is in a document of about `length` tokens that cannot be excerpted."""
    document = {
        "id": "vault",
        "text": f"The code of vault {index} is c{index}." + " so" * length,
        "whole": True,
    }
    return {"question": f"What opens vault {index}?", "answer": f"c{index}", "documents": [document], **fields}


def build_sweep(cases, budgets=(50, 200), **options):
    return Sweep(cases, budgets, **{"model": "gpt-4o"} | options)


def echo_last_message(request):
    """Simulate a model that repeats the last message."""
    return request["messages"][-1]["content"]


def test_recommendation_ignores_a_gain_within_tolerance():
    def send_request(request):
        text = echo_last_message(request)
        return Answer(text, seconds=1.35 if "[annex]" in text else 1.0)

    annex = {"id": "annex", "text": "no " * 2100, "whole": True}
    lengths = [2500] + [1500] * 10 + [10] * 489
    cases = [build_case(index, length) for index, length in enumerate(lengths)]
    for case in cases[-50:]:
        case["documents"].append(annex)
    curve = build_sweep(cases, (1000, 2000, 4000)).run(send_request, floor=0.9)
    assert [point.accuracy.value for point in curve.points] == [0.978, 0.998, 1]
    assert curve.recommended == 2000
    assert curve.reason.startswith("Over 2,000, 4,000 adds 0.2 points of accuracy")
    assert "35% latency" in curve.reason


def test_run_without_a_model_measures_evidence_and_input_cost():
    curve = build_sweep([build_case(1), build_case(2, 100)], budget=Budget(prices="10,30")).run()
    assert [point.evidence.value for point in curve.points] == [0.5, 1]
    assert (curve.quality, curve.recommended, curve.points[0].accuracy) == ("evidence", 200, None)
    assert curve.points[1].cost == Decimal(str(curve.points[1].input_tokens)) * 10 / 1_000_000


def test_unknown_price_gives_unknown_cost():
    curve = build_sweep([build_case(1)], model="homemade", budget=Budget(window=4000)).run()
    assert curve.points[0].cost is None
    assert "unknown" in str(curve)


def test_no_budget_is_recommended_below_the_floor():
    curve = build_sweep([build_case(1), build_case(2, 900)]).run(floor=0.9)
    assert curve.recommended is None
    assert curve.reason.startswith("No budget reaches the floor of 90.0%")


def test_case_that_does_not_fit_counts_as_a_failure():
    curve = build_sweep([build_case(1)], (5, 200), section="input").run(echo_last_message)
    assert [(point.refused, point.accuracy.value) for point in curve.points] == [(1, 0), (0, 1)]


def test_history_section_can_be_varied():
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": f"We spoke of topic t{index} at length."}
        for index in range(61)
    ]
    case = {"request": {"model": "gpt-4o", "messages": messages}, "evidence": [f"t{index}" for index in range(61)]}
    curve = Sweep([case], (100, 2000), "history").run()
    assert [point.evidence.value for point in curve.points] == [0, 1]


def test_evidence_missing_from_the_input_is_noted():
    curve = build_sweep([build_case(1), build_case(2, evidence="a fact that no document has")]).run()
    assert "The first is cases[1]." in curve.notes[0]


def test_request_shared_by_several_budgets_is_sent_once():
    sent_requests = []

    def send_request(request):
        sent_requests.append(request)
        return "c1"

    build_sweep([build_case(1)], (100, 200, 300)).run(send_request)
    assert len(sent_requests) == 1


def test_interrupted_run_resumes_from_a_journal_without_text(tmp_path):
    journal = tmp_path / "journal"
    sent_requests = []

    def send_request(request):
        sent_requests.append(echo_last_message(request))
        if len(sent_requests) == 4:
            raise KeyboardInterrupt
        return sent_requests[-1]

    cases = [build_case(index) for index in range(10)]
    with pytest.raises(KeyboardInterrupt):
        build_sweep(cases).run(send_request, journal=journal)
    with journal.open("a") as file:
        file.write('\n[1, "cut short')
    estimate = build_sweep(cases).estimate(journal)
    assert (estimate.completed_calls, estimate.calls) == (3, 7)
    assert build_sweep(cases).run(send_request, journal=journal, workers=3).points[0].accuracy.value == 1
    assert len(sent_requests) == 11
    assert "vault" not in journal.read_text()


def test_custom_grader():
    curve = build_sweep([build_case(1, weight=0.25)]).run(
        echo_last_message, grade=lambda case, reply: case.fields["weight"]
    )
    assert curve.points[0].accuracy.value == 0.25
    with pytest.raises(InvalidSetting, match="from 0 to 1"):
        build_sweep([build_case(1)]).run(echo_last_message, grade=lambda case, reply: 7)


def test_citations_are_measured_separately_from_answers():
    sweep = build_sweep([build_case(1), build_case(2)])
    point = sweep.run(lambda request: "c1" if "c1" in echo_last_message(request) else "c2 [vault]").points[0]
    assert (point.accuracy.value, point.citations.value) == (1, 0.5)
    assert has_citation("So [a, FAQ].", ["faq"])
    assert not has_citation("The faq says [faq2].", ["faq"])


@pytest.mark.parametrize(
    ("answer", "reply", "is_correct"),
    [
        ("4", "It takes 4 days.", True),
        ("4", "It takes 14 or 4.5 days.", False),
        ("1200 euros", "1,200 Euros!", True),
        ("十四天", "退款需要十四天。", True),
        ("vault", "I do not know [vault].", False),
    ],
)
def test_default_grader(answer, reply, is_correct):
    assert has_answer(Case.parse(build_case(1, answer=answer), "here"), reply) == is_correct


def test_intervals_match_reference_values():
    wilson = intervals.estimate_proportion([1] * 81 + [0] * 182)  # Newcombe 1998, example 1
    assert (round(wilson.low, 4), round(wilson.high, 4)) == (0.2553, 0.3662)
    values = [random.Random(seed).random() for seed in range(200)]
    assert intervals.estimate_p95(values).value == numpy.percentile(values, 95, method="inverted_cdf")


def test_intervals_have_about_95_percent_coverage():
    rng = random.Random(0)
    p95_hit_count = 0
    gain_hit_count = 0
    for _ in range(400):
        draws = [rng.random() for _ in range(150)]
        interval = intervals.estimate_p95(draws)
        p95_hit_count += interval.low <= 0.95 <= interval.high
        low, high = intervals.estimate_paired_difference(
            [draw < 0.5 for draw in draws], [0.1 < draw < 0.7 for draw in draws]
        )
        gain_hit_count += low <= 0.1 <= high
    assert 370 <= p95_hit_count < 400
    assert 370 <= gain_hit_count < 400


def test_saved_curve_round_trips_and_damaged_file_is_reported(tmp_path):
    curve = build_sweep([build_case(1)]).run(echo_last_message)
    curve.save(tmp_path / "good.json")
    (tmp_path / "bad.json").write_text(json.dumps(curve.to_dict() | {"points": []}))
    curves, errors = load_saved_runs(tmp_path)
    assert curves == [curve] == [Curve.load(tmp_path / "good.json")]
    assert "damaged run (points" in errors["bad.json"]


def test_regression_is_detected_and_different_cases_are_rejected():
    baseline = build_sweep([build_case(1), build_case(2)]).run()
    assert find_regressions(baseline, baseline) == []
    assert find_regressions(build_sweep([build_case(1), build_case(2, 100)]).run(), baseline) == [
        "At 50, evidence fell from 100.0% to 50.0%."
    ]
    with pytest.raises(InvalidInput, match="other questions"):
        find_regressions(build_sweep([build_case(3)]).run(), baseline)


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([], {}, "no cases"),
        ([{"answer": "x"}], {}, r"cases\[0\]: A case needs a `question`"),
        ([{"question": "Why?"}], {}, "No case has `evidence`"),
        ([build_case(1)], {"section": "document"}, "Did you mean 'documents'"),
        ([build_case(1)], {"budgets": []}, "from 1 to 50 budgets"),
        ([build_case(1)], {"model": None}, "needs a model"),
    ],
)
def test_invalid_input_is_reported(cases, options, message):
    with pytest.raises((InvalidInput, InvalidSetting), match=message):
        build_sweep(cases, **options).run()
