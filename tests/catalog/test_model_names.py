import pytest

from windowfit.model_names import ClaudeVersion, parse_claude_version


@pytest.mark.parametrize(
    ("model", "number", "tier", "is_canonical"),
    [
        ("us.anthropic.Claude-Sonnet-4-5-20250929-v1:0", (4, 5), "sonnet", True),
        ("claude-sonnet-4-20250514", (4, 0), "sonnet", True),
        ("claude-opus-4-10", (4, 10), "opus", True),
        ("claude-fable-5.1", (5, 1), "fable", True),
        ("claude-3-5-haiku-latest", (3, 5), None, True),
        ("sonnet-4", (4, 0), "sonnet", False),
        ("anthropic.claude-v2:1", (2, 0), None, False),
        ("claude-instant-1-100k", (1, 0), None, False),
    ],
)
def test_claude_version_is_parsed(model, number, tier, is_canonical):
    assert parse_claude_version(model) == ClaudeVersion(number, tier, is_canonical)


@pytest.mark.parametrize("model", [None, "", "gpt-4", "claude-opus-latest"])
def test_name_without_a_claude_version_gives_none(model):
    assert parse_claude_version(model) is None
