from datetime import date

import pytest

from windowfit import catalog


@pytest.mark.parametrize(
    ("name", "window", "input_cap", "output_cap", "reasons"),
    [
        ("gpt-4", 8192, None, None, False),
        ("gpt-4o", 128_000, None, 16_384, False),
        ("gpt-4o-2024-05-13", 128_000, None, 4096, False),
        ("gpt-3.5-turbo-0613", 4096, None, None, False),
        ("gpt-4.1", 1_047_576, None, 32_768, False),
        ("o3", 200_000, None, 100_000, True),
        ("gpt-5", 400_000, 272_000, 128_000, True),
        ("gpt-5.1-codex", 400_000, 272_000, 128_000, True),
        ("gpt-5.6", 1_050_000, 922_000, 128_000, True),
        ("gpt-6-sol", 1_050_000, 922_000, 128_000, True),
        ("claude-sonnet-4-5", 200_000, None, 64_000, True),
        ("claude-sonnet-4-5-20250929", 200_000, None, 64_000, True),
        ("claude-opus-5", 1_000_000, None, 128_000, True),
        ("gemini-2.5-pro", 1_048_576, 1_048_576, 65_536, True),
    ],
)
def test_limits_of_the_main_models(name, window, input_cap, output_cap, reasons):
    model = catalog.lookup(name)
    assert (model.window, model.input_cap, model.output_cap, model.reasons) == (window, input_cap, output_cap, reasons)


BEDROCK_HAIKU_ID = "anthropic.claude-haiku-4-5-20251001-v1:0"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (" GPT-4o ", "openai gpt-4o"),
        ("gpt-4o-mini-2031-01-01", "openai gpt-4o-mini"),
        ("openai/gpt-5", "openai gpt-5"),
        ("azure/gpt-4o", "azure gpt-4o"),
        ("gpt-35-turbo", "azure gpt-35-turbo"),
        ("ft:gpt-4o-mini-2024-07-18:acme::9xYz", "openai ft:gpt-4o-mini-2024-07-18"),
        ("gpt-4o-mini-2024-07-18.ft-0e208cf3", "openai ft:gpt-4o-mini-2024-07-18"),
        ("claude-sonnet-4-20250514", "anthropic claude-sonnet-4"),
        ("claude-3-5-haiku-latest", "anthropic claude-3-5-haiku"),
        ("anthropic/claude-sonnet-4.5", "anthropic claude-sonnet-4-5"),
        ("openrouter/openai/gpt-4o", "openrouter openai/gpt-4o"),
        ("openai/gpt-4o:nitro", "openrouter openai/gpt-4o"),
        ("claude-sonnet-4-5@20250929", "vertex claude-sonnet-4-5@20250929"),
        ("models/gemini-2.5-flash", "gemini gemini-2.5-flash"),
        ("gemini-2.0-flash-001", "gemini gemini-2.0-flash"),
        ("projects/p/locations/global/publishers/google/models/gemini-2.5-pro", "vertex gemini-2.5-pro"),
        (f"eu.{BEDROCK_HAIKU_ID}", f"bedrock {BEDROCK_HAIKU_ID}"),
        (f"global.{BEDROCK_HAIKU_ID}", f"bedrock global.{BEDROCK_HAIKU_ID}"),
        (f"bedrock/converse/us.{BEDROCK_HAIKU_ID}", f"bedrock {BEDROCK_HAIKU_ID}"),
        (BEDROCK_HAIKU_ID.replace(":", "%3A"), f"bedrock {BEDROCK_HAIKU_ID}"),
        (f"arn:aws:bedrock:us-east-1::foundation-model/{BEDROCK_HAIKU_ID}", f"bedrock {BEDROCK_HAIKU_ID}"),
        (
            f"arn:aws-us-gov:bedrock:us-gov-west-1:123456789012:inference-profile/us-gov.{BEDROCK_HAIKU_ID}",
            f"bedrock {BEDROCK_HAIKU_ID}",
        ),
        ("groq/openai/gpt-oss-120b", "groq openai/gpt-oss-120b"),
        ("llama-3.3-70b-versatile", "groq llama-3.3-70b-versatile"),
        ("mistral-large-latest", "mistral mistral-large-latest"),
        ("glm-5.2", "zai glm-5.2"),
    ],
)
def test_name_resolves_to_its_model(name, expected):
    model = catalog.lookup(name)
    assert f"{model.provider} {model.name}" == expected


@pytest.mark.parametrize(
    "name",
    [
        *("", "/", "gpt", "gpt-4o-mini-ultra", "gpt-4-0314-x", "gpt-99", "my-gpt-4o", "acme/gpt-4o", "azure/prod"),
        *("\ud83d", "azure/" * 300, "gpt-4o" * 1000),
        "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc123",
        f"{BEDROCK_HAIKU_ID}:48k",
        # A local server chooses its own window.
        *("gpt-oss:20b", "qwen3:0.6b", "mistral-nemo", "mistral-small:latest", "deepseek-r1", "command-r", "qwen3-32b"),
        *("ollama/deepseek-v4-flash", "hosted_vllm/glm-4.6", "models/gemma-3-27b-it.gguf", "gemma-3-27b-it"),
        *("openai/gpt-oss-20b", "google/gemma-3-27b-it", "meta-llama/Llama-3.1-8B-Instruct", "microsoft/phi-4"),
    ],
)
def test_uncertain_name_is_unknown(name):
    assert catalog.lookup(name) is None


def test_ambiguous_name_gets_the_smaller_window():
    windows = {catalog.lookup(name).window for name in ("deepseek-chat", "openrouter/deepseek/deepseek-chat")}
    assert len(windows) == 2
    assert catalog.lookup("deepseek/deepseek-chat").window == min(windows)


def test_fine_tuned_model_does_not_inherit_prices():
    base_model = catalog.lookup("mistral-small-latest")
    fine_tuned_model = catalog.lookup("ft:mistral-small-latest:a:20260101:b")
    assert base_model.prices
    assert (fine_tuned_model.window, fine_tuned_model.prices) == (base_model.window, None)


def test_prices_include_cache_rates_and_tiers():
    prices = catalog.lookup("gpt-5.6").prices
    [(threshold, long_context)] = prices.tiers
    assert threshold == 272_000
    assert prices.cached_input < prices.input < prices.cache_write < long_context.cache_write


def test_every_entry_is_valid_and_resolvable():
    assert date(2027, 1, 1) <= date.fromisoformat(catalog.snapshot_date())
    assert len(catalog.models()) > 1000
    for model in catalog.models():
        assert all(
            0 < cap <= model.window for cap in (model.window, model.input_cap, model.output_cap) if cap is not None
        )
        assert model.prices is None or model.prices.input > 0 or model.name.endswith(":free")
        assert catalog.lookup(f"{model.provider}/{model.name}").window <= model.window
