import json
import tomllib

import pytest

from windowfit import Budget, Section, fit

SYSTEM = "Be brief."
QUESTION = "And what about the roses?"
TURNS = [
    (role, f"Turn {index} of {role}. " + "Water the beds at dawn. " * 20)
    for index in range(12)
    for role in ("user", "assistant")
]
TURNS.append(("user", QUESTION))
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
GEMINI_ROLES = {"user": "user", "assistant": "model"}
REQUESTS = {
    "openai-chat": {"model": "gpt-4o", "messages": [{"role": "system", "content": SYSTEM}, *MESSAGES]},
    "openai-responses": {"model": "gpt-4o", "instructions": SYSTEM, "input": MESSAGES},
    "anthropic": {"model": "claude-sonnet-4-5", "max_tokens": 100, "system": SYSTEM, "messages": MESSAGES},
    "gemini": {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "contents": [{"role": GEMINI_ROLES[role], "parts": [{"text": text}]} for role, text in TURNS],
    },
}
CHAT_JSON = json.dumps(REQUESTS["openai-chat"])


@pytest.mark.parametrize("api", REQUESTS)
def test_the_outline_matches_the_fitted_request(start_dashboard, api):
    form = {"request": json.dumps(REQUESTS[api]), "settings": {"max_input": 1200}}
    result = start_dashboard().send("/api/fit", form).json
    assert json.loads(result["request"]) == fit(REQUESTS[api], Budget(max_input=1200)).request
    assert [row["text"] for row in result["given"]] == [SYSTEM, *(text for _, text in TURNS)]
    assert {row["status"] for row in result["given"]} == {"kept", "dropped"}
    for row in result["given"]:
        is_sent_uncut = any(
            sent["kind"] == row["kind"] and sent["text"].endswith(row["text"]) for sent in result["sent"]
        )
        assert is_sent_uncut == (row["status"] == "kept")


def test_the_outline_marks_cut_tools_results_and_documents(start_dashboard):
    client = start_dashboard()
    sample = client.send("/static/samples/request.json").json
    form = {"request": json.dumps(sample["request"]), "documents": json.dumps(sample["documents"])}
    sections = {"tools": {"max": 90}, "tool_results": {"max": 120}, "documents": {"max": 200}}
    rows = client.send("/api/fit", form | {"settings": {"sections": sections}}).json["given"]
    assert {row["kind"] for row in rows if row["status"] != "kept"} == {"tool", "result", "document"}


@pytest.mark.parametrize(
    "existing_toml",
    [
        "",
        "max_input = 5000\ncache = true\n[alerts]\nmin_calls = 5",
        'overflow = "refuse"\n[sections.history]\nmin = 100\nmax = "90%"\n',
        '[models."gpt-*"]\nmax_input = 2000\nmargin = 50\n[[quotas]]\nscope = "all"\nperiod = "day"\nmax_cost = 5\n',
    ],
)
def test_the_copied_settings_give_the_same_request_when_appended(start_dashboard, tmp_path, existing_toml):
    path = tmp_path / "windowfit.toml"
    path.write_text(existing_toml)
    settings = {"max_input": 900, "cache": False, "cut_order": ["history"], "sections": {"history": {"max": 500}}}
    client = start_dashboard(budget=Budget.load(path))
    result = client.send("/api/fit", {"request": CHAT_JSON, "settings": settings}).json
    path.write_text(existing_toml + result["settings"])
    assert fit(json.loads(CHAT_JSON), Budget.load(path)).request == json.loads(result["request"])


def test_the_copied_settings_include_the_existing_table_of_the_model(start_dashboard):
    budget = Budget(models={"GPT-4o": {"max_input": 2000, "prices": [1, 2]}})
    form = {"request": CHAT_JSON, "settings": {"max_input": 900}}
    text = start_dashboard(budget=budget).send("/api/fit", form).json["settings"]
    assert "Replace" in text
    assert tomllib.loads(text) == {"models": {"GPT-4o": {"max_input": 900, "prices": [1, 2]}}}


@pytest.mark.parametrize("model", ["gpt-4.1", 'a "b"\n[serve]\\ 灯'])
def test_a_typed_model_is_in_both_copies(start_dashboard, model):
    form = {"request": CHAT_JSON, "model": model, "settings": {"window": 9000}}
    result = start_dashboard().send("/api/fit", form).json
    assert json.loads(result["request"])["model"] == model
    assert tomllib.loads(result["settings"]) == {"models": {model: {"window": 9000}}}


@pytest.mark.parametrize(
    ("text", "expected_kind"),
    [
        (CHAT_JSON, "request"),
        (json.dumps({"custom_id": "a", "body": REQUESTS["openai-chat"]}), "request"),
        (json.dumps(MESSAGES), "request"),
        ("{", "request"),
        (f"{CHAT_JSON}\r\n{CHAT_JSON}\r\n", "log"),
        ('{"text": "One"}\n{"text": "Two"}', "documents"),
        ('["One"]', "documents"),
    ],
    ids=range(7),
)
def test_the_kind_of_a_file_is_detected(start_dashboard, text, expected_kind):
    assert start_dashboard().send("/api/detect", {"text": text}).json == expected_kind


def test_page_settings_override_the_server_budget(start_dashboard):
    budget = Budget(overflow="stages", models={"gpt-*": {"max_input": 2000}}, sections={"history": Section(max=700)})
    client = start_dashboard(budget=budget)
    assert client.send("/api/fit", {"request": CHAT_JSON}).json["report"]["input_budget"] == 2000
    settings = {"max_input": 1500, "sections": {"history": {"min": 10, "max": None}}}
    report = client.send("/api/fit", {"request": CHAT_JSON, "settings": settings}).json["report"]
    assert report["input_budget"] == 1500
    assert report["sections"]["history"]["after"] <= 700


def test_a_refusal_states_a_sufficient_budget(start_dashboard):
    client = start_dashboard()
    required_tokens = client.send("/api/fit", {"request": CHAT_JSON, "settings": {"max_input": 5}}).json["refusal"][
        "needed"
    ]
    assert (
        client.send("/api/fit", {"request": CHAT_JSON, "settings": {"max_input": required_tokens}}).json["report"][
            "upper"
        ]
        <= required_tokens
    )


def test_large_integers_and_lone_surrogates_round_trip(start_dashboard):
    request = {"model": "gpt-4o", "seed": 2**62 + 1, "messages": [{"role": "user", "content": "灯台 \ud83d"}]}
    text = (
        start_dashboard()
        .send("/api/fit", {"request": "\ufeff" + json.dumps(request, ensure_ascii=False)})
        .json["request"]
    )
    assert json.loads(text.encode()) == request


@pytest.mark.parametrize("name", ["tokenizer", "models", "fallback_models"])
def test_no_setting_can_name_a_file_or_a_host(start_dashboard, tmp_path, name):
    response = start_dashboard().send("/api/fit", {"request": CHAT_JSON, "settings": {name: str(tmp_path)}})
    assert response.status == 400
    assert response.text.startswith(f"settings.{name}: Extra")


def test_a_model_name_is_never_a_path(start_dashboard, tmp_path):
    (tmp_path / "tokenizer.json").write_text("This would fail to load.")
    response = start_dashboard().send(
        "/api/fit", {"request": CHAT_JSON, "model": str(tmp_path), "settings": {"window": 8000}}
    )
    assert response.json["report"]["exact"] is False


@pytest.mark.parametrize(
    ("form", "expected_message"),
    [
        ({"request": '{"model": '}, "line 1, column 11"),
        ({"request": "[]"}, "must be one JSON object"),
        ({"request": "5"}, "A request is an object"),
        ({"request": CHAT_JSON, "documents": "[1]"}, "documents[0]"),
        ({"request": CHAT_JSON, "model": "our-own"}, "Set `window`"),
        ({"request": CHAT_JSON, "settings": {"sections": {"histroy": {"max": 1}}}}, "Did you mean 'history'"),
    ],
)
def test_invalid_input_returns_400_with_a_message(start_dashboard, form, expected_message):
    response = start_dashboard().send("/api/fit", form)
    assert response.status == 400
    assert expected_message in response.text
