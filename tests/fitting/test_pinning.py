import json

import pytest
from conversations import APIS, ToolStep, User, build_request_body, build_tool_definition, generate_prose

from windowfit import Budget, DoesNotFit, InvalidSetting, fit

SKILL_TEXT = generate_prose(400, seed=99)
TOOLS = [build_tool_definition(f"ledger_{index}", generate_prose(30, index)) for index in range(60)]


def build_run(api):
    """Return a tool loop whose first call is to `load_skill`, and whose other calls are to `look_up`."""
    steps = [ToolStep([generate_prose(200, seed)]) for seed in range(30)]
    text = json.dumps(build_request_body(api, [User("Plan the berths."), ToolStep([SKILL_TEXT]), *steps]))
    return json.loads(text.replace('"look_up"', '"load_skill"', 2 if api in ("gemini", "ollama") else 1))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("patterns", ["load_skill", ["other", "Load_*"], {"load_skill"}])
def test_keep_results_pins_the_results_of_matching_tools(api, patterns):
    fitted = fit(build_run(api), Budget(max_input=2500, keep_results=patterns), api=api)
    assert fitted.report.cuts
    assert json.dumps(SKILL_TEXT) in json.dumps(fitted.request)


@pytest.mark.parametrize("api", APIS)
def test_pinned_results_over_the_budget_name_the_setting(api):
    with pytest.raises(DoesNotFit, match=r"`keep_results` \(look_\*\)"):
        fit(build_run(api), Budget(max_input=2500, keep_results=["look_*"]), api=api)


@pytest.mark.parametrize("api", APIS)
def test_keep_tools_pins_matching_definitions(api):
    request = build_request_body(api, [User("When does the ferry leave?")], tools=TOOLS)
    report = fit(request, Budget(max_input=2000, keep_tools=["ledger_5?", "ledger_33"]), api=api).report
    cut_names = {cut.place for cut in report.cuts}
    assert cut_names
    assert cut_names.isdisjoint(f"ledger_{index}" for index in [33, *range(50, 60)])
    with pytest.raises(DoesNotFit, match=r"`keep_tools` \(\*\)"):
        fit(request, Budget(max_input=2000, keep_tools="*"), api=api)


@pytest.mark.parametrize("value", [[""], [3], 3, ["name"] * 257, ["n" * 257]])
def test_invalid_patterns_are_rejected(value):
    with pytest.raises(InvalidSetting, match="keep_results"):
        Budget(keep_results=value)
