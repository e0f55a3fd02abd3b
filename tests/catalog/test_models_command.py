import json

import pytest
from click.testing import CliRunner

from windowfit import catalog
from windowfit.cli.models import command
from windowfit.errors import InvalidSetting
from windowfit.prices import Prices


def run_command(*arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


def list_models(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)["models"]


def test_exact_name_shows_one_model():
    _, row, note = run_command("openai/GPT-5").stdout.splitlines()
    assert row.split()[:5] == ["openai", "gpt-5", "400,000", "272,000", "128,000"]
    assert catalog.snapshot_date() in note


def test_pattern_and_provider_filter_the_list():
    assert {model["provider"] for model in list_models("gpt-4o*")} >= {"openai", "azure"}
    assert {model["provider"] for model in list_models("gpt-4o*", "--provider", "Azure")} == {"azure"}
    assert [model["provider"] for model in list_models("gpt-4o", "--provider", "azure")] == ["azure"]
    assert len(list_models()) == len(catalog.models())


def test_partial_name_lists_matches_with_a_warning():
    result = run_command("gpt-oss-20b")
    assert "needs its window set" in result.stderr
    assert "groq" in result.stdout


def test_json_prices_round_trip():
    [model] = list_models("gpt-5.6")
    assert Prices.parse(model["prices"]) == catalog.lookup("gpt-5.6").prices


def test_misspelt_name_suggests_the_closest_one():
    with pytest.raises(InvalidSetting, match="Did you mean 'claude-opus-5'"):
        run_command("cluade-opus-5")
    with pytest.raises(InvalidSetting, match="Did you mean 'bedrock'"):
        run_command("--provider", "bedrok")
