import dataclasses
import pickle
import re

import pytest
from conversations import build_chat_turns, build_request_body

from windowfit import Budget, InvalidSetting, Section, fit

SETTINGS_TOML = """
window = 8192
output = "extract"

[sections.history]
max = "50%"

[models."qwen*"]
window = 32768

[models."qwen-small"]
window = 2048
sections.tools.min = 100

[serve]
port = 9000
"""


def test_settings_file_applies_overrides_per_model(tmp_path):
    path = tmp_path / "windowfit.toml"
    path.write_text(SETTINGS_TOML)
    budget = Budget.load(path)
    windows = [
        fit(build_request_body("openai-chat", build_chat_turns(1), model=name), budget).report.window
        for name in ("a", "Qwen3", "qwen-small")
    ]
    assert windows == [8192, 32768, 2048]
    assert budget.for_model("qwen-small").sections == {"history": Section(max=0.5), "tools": Section(min=100)}


def test_bom_crlf_and_letter_case_do_not_change_the_settings(tmp_path):
    unix_path = tmp_path / "a.toml"
    unix_path.write_text(SETTINGS_TOML)
    windows_text = SETTINGS_TOML.replace("output", "Output").replace("extract", "Extract").replace("\n", "\r\n")
    windows_path = tmp_path / "b.toml"
    windows_path.write_bytes(windows_text.encode("utf-8-sig"))
    assert Budget.load(windows_path) == Budget.load(unix_path)
    windows_path.write_bytes(windows_text.encode("utf-16"))
    with pytest.raises(InvalidSetting, match="Save it as UTF-8"):
        Budget.load(windows_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_imput": 5}, "max_imput is unknown. Did you mean 'max_input'?"),
        ({"window": "8k"}, "window must be a whole number of tokens"),
        ({"window": 1000, "output": 900}, "output (900) and margin (200) leave no input"),
        ({"sections": {"histroy": {"max": 5}}}, "sections.histroy is unknown. Did you mean 'history'?"),
        ({"sections": {"tools": {"min": 9, "max": 5}}}, "sections.tools.min (9) is above max (5)"),
        ({"sections": {"tools": {"max": 1.5}}}, "sections.tools.max must be tokens"),
        ({"cut_order": ["tools", "question"]}, "cut_order[1] cannot be 'question'"),
        ({"models": {"a": {"cache": "no"}}}, 'models."a".cache must be true or false'),
        ({"quotas": [{"period": "day", "max_cost": "1e-999999"}]}, "quotas[0].max_cost must be from 0.000000001"),
        ({"max_cost": -1}, "max_cost must be an amount of money above 0"),
    ],
)
def test_invalid_setting_is_named_by_its_path(values, message):
    with pytest.raises(InvalidSetting, match=re.escape(message)):
        Budget.parse(values)


def test_section_minimums_above_the_budget_raise():
    budget = Budget(max_input=1000, sections={"history": Section(min=700), "documents": Section(min=0.5)})
    with pytest.raises(InvalidSetting, match=r"sections\.documents\.min is 500, sections\.history\.min is 700"):
        fit(build_request_body("openai-chat", build_chat_turns(1)), budget)


def test_budget_setting_passed_to_fit_raises_with_a_hint():
    with pytest.raises(InvalidSetting, match=re.escape("Pass Budget(window=...)")):
        fit(build_request_body("openai-chat", build_chat_turns(1)), window=4000)


def test_budget_is_picklable_hashable_and_immutable():
    budget = Budget(window=4000, sections={"lore": Section(max=0.1)}, models={"a": {"margin": 0}})
    assert pickle.loads(pickle.dumps(budget)) == budget
    assert hash(dataclasses.replace(budget)) == hash(budget)
    with pytest.raises(dataclasses.FrozenInstanceError):
        budget.window = 1
    with pytest.raises(TypeError):
        budget.sections["tools"] = Section()
