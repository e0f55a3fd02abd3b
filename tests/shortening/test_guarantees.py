"""What holds for every text: the budget, valid JSON, marked gaps and linear time."""

import json
import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from windowfit import cache
from windowfit.counting import get_token_counter
from windowfit.fitting.text.shortening import OMITTED, shorten_text

COUNTER = get_token_counter("gpt-4o", "openai-chat")
counters = st.sampled_from([COUNTER, get_token_counter("claude-sonnet-4-5", "anthropic")])
queries = st.sampled_from(["", "Why did pay fail?", '{"path": "/a/b/c.py", "cut', "退款\n\ud800"])

FRAGMENTS = [
    *("\n", "\r\n", " ", "\t", "\0", "\ud800", "\ufeff", "退款很快。", "x" * 900, "1e999", "nan", '"', "{", "]", "|"),
    *("Pay now. ", "However, it may fail.\n", "# Title\n", "1. Pay.\n2. Go.\n", "```\n", "|---|---|\n", "| a | 1 |\n"),
    *("def pay(x):\n", "    return x\n", "}\n", '"""\n', "a,b\n", "1,2\n", "A  B\n", "key: 1\n", "- id: 2\n  a: b\n"),
    *("diff --git a b\n", "--- a\n+++ b\n", "@@ -1 +1 @@\n", "+new\n", "a.py:1:x\n", "10:00 ERROR pay\n", "E   x\n"),
    *("<html>", "<p>", "</p>", "<a>b</a>", "<?xml?>", "<td>", "<pre>", "<li>", '{"a": 1}\n', "[{'a': 1}, ", "{'a': 2}"),
]
runs = st.builds(str.__mul__, st.sampled_from(FRAGMENTS), st.sampled_from([1, 1, 2, 9, 40]))
texts = st.lists(runs, max_size=10).map("".join)
json_values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text(max_size=3), inner, max_size=6),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(texts, st.integers(20, 400), counters, queries, st.sampled_from(["", "a.py", "a.md", "a.yaml"]), st.booleans())
def test_any_text_fits(text, max_tokens, counter, query, source_name, has_line_numbers):
    if has_line_numbers:
        text = "\n".join(f"{number}\t{line}" for number, line in enumerate(text.split("\n"), 1))
    excerpt = shorten_text(text, max_tokens, counter, query, source_name)
    assert counter.count_upper_bound(excerpt) <= max_tokens
    if counter.count_upper_bound(text) <= max_tokens:
        assert excerpt == text
    cache.clear()
    assert shorten_text(text, max_tokens, counter, query, source_name) == excerpt


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(json_values, st.sampled_from([list, dict, str]), st.integers(0, 400), counters, queries)
def test_json_stays_valid_and_any_loss_is_marked(value, root_type, max_tokens, counter, query):
    root = {list: [value] * 7, dict: {"a": value, "b": [value]}, str: json.dumps([value])}[root_type]
    excerpt = shorten_text(json.dumps(root), max_tokens, counter, query)
    parsed = json.loads(excerpt.encode())
    assert type(parsed) is root_type
    assert counter.count_upper_bound(excerpt) <= max(max_tokens, 25)
    if "omitted" not in excerpt and "\\ufeff" not in json.dumps(root) and root_type is not str:
        assert len(parsed) == len(root)


def test_a_budget_too_small_for_anything_gives_a_bare_marker():
    assert shorten_text("The road goes on. " * 50, 0, COUNTER) == OMITTED


def test_xml_entities_are_not_expanded():
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(12))
    text = f'<?xml version="1.0"?><!DOCTYPE r [<!ENTITY e0 "ha">{entities}]><r>{"<a>&e12;</a>" * 500}</r>'
    excerpt = shorten_text(text, 200, COUNTER)
    assert "&e" in excerpt
    assert "haha" not in excerpt


@pytest.mark.parametrize(
    ("prefix", "repeated"),
    [
        ("", "function a(b){return b+1};"),
        ("", "QUJD"),
        ("", "灯"),
        ("", "["),
        ("", "But it is so. "),
        ("", "words that go on and on and on and on,\n\n"),
        ("<?xml?>", "<element "),
        ("<html><p>x</p>", "<!--"),
        ("a,b\n", '1,"'),
    ],
)
def test_malformed_or_unbroken_text_is_shortened_quickly(prefix, repeated):
    text = prefix + repeated * (500_000 // len(repeated))
    start = time.process_time()
    excerpt = shorten_text(text, 200, COUNTER, "Where is it?")
    assert time.process_time() - start < 5
    assert "omitted" in excerpt
    assert COUNTER.count_upper_bound(excerpt) <= 200


def test_a_kind_is_imported_only_when_it_is_met():
    program = """
import sys
from windowfit.counting import get_token_counter
from windowfit.fitting.text.shortening import shorten_text
shorten_text(str(list(range(900))), 50, get_token_counter("gpt-4o", "openai-chat"))
print(*[name.rpartition(".")[2] for name in sys.modules if ".kinds." in name])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["json"]
