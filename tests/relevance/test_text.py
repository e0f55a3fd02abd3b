import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from windowfit.errors import InvalidSetting
from windowfit.relevance.bm25 import Bm25Index
from windowfit.relevance.scorer import apply_scorer
from windowfit.relevance.text.sentences import split_sentences
from windowfit.relevance.text.terms import extract_terms

WORDS = ["TORT", "CONTRACT", "STATUTE", "EQUITY", "WARRANTY", "NEGLIGENCE", "FRAUD"] * 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The refunds were processed", ["refund", "process"]),
        ("ＲＥＦＵＮＤＳ, cafe\u0301", ["refund", "café"]),
        ("get_user_id", ["get", "user", "id"]),
        ("用Python写代码", ["python", "用", "写代", "代码"]),
        ("भारत की राजधानी।", ["भारत", "राजधानी"]),
        ("lone \ud800 half", ["lone", "half"]),
    ],
)
def test_extract_terms(text, expected):
    assert extract_terms(text) == expected


def test_extract_terms_is_thread_safe():
    with ThreadPoolExecutor(8) as pool:
        term_lists = list(pool.map(extract_terms, [f"thread{index}walking" for index in range(500)]))
    assert term_lists == [[f"thread{index}walk"] for index in range(500)]


def test_bm25_prefers_rare_terms_and_short_texts():
    index = Bm25Index(["red fox", "red hen", "red fox in a long dull story of woods", "blue whale"])
    short, common, long, unrelated = index.score_query("red foxes")
    assert short > long > common > unrelated == 0


def test_bm25_without_terms():
    assert Bm25Index([]).score_query("fox") == []
    assert Bm25Index(["", "the"]).score_query("fox") == [0, 0]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Rao paid $4.50. ", "She left."],
        ["他来了。", "1963年他走了。"],
        ["यह घर है। ", "वह नदी है।"],
        ["लेखक जेम्स ओ. मैकिंसे थे। ", "वह नदी है।"],
        ["将军法兰西斯科.马勒带领士兵。", "他输了。"],
        ["Run it.\n", "```py\nx = 1. Then\n\ny = 2\n```\n", "Done."],
        ["````\n```\nInner. Text.\n```\n````\r\n", "Done."],
        ["Open.\n", "~~~\nNever. Closed."],
        ["| One. Two. | b |\n", "| c | Three. Four. |"],
        ["<tr><td>One. Two.</td>\n<td>b</td></tr>\n", "Done."],
        ["# Terms\n", "8. Text that is\nwrapped stays whole. ", "**So does this.** ", "Next."],
        ["In no event and under no theory will the\n\nsupplier be liable. ", "Next."],
        ["In no event and under no theory will the\n\f\nSupplier be liable. ", "Next."],
        ["Pipe the output of a | b into\nthe file. ", "Next."],
        [
            "IN NO EVENT,\n" + "".join(f"{word} OR ANY OTHER THEORY OF LIABILITY,\n" for word in WORDS) + "IS IT SO. ",
            "Next.",
        ],
        ["Half \ud800 a pair. ", "Next."],
        [f"log line {index} ok\n" for index in range(400)],
        [f"Sentence number {index} is here. " for index in range(400)],
    ],
)
def test_split_sentences(sentences):
    assert split_sentences("".join(sentences)) == sentences


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(["a", "B", ". ", " ", "\n", "\r\n", "。", "|", "```", '"', "好", "😀", "x" * 1999])))
def test_split_sentences_is_lossless(parts):
    text = "".join(parts)
    assert "".join(split_sentences(text)) == text
    assert all(split_sentences(text))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([-10, 0, 30], [0, 0.25, 1]),
        ([7, 7, 7], [0, 0, 0]),
        ([-1e308, 0, 1e308], [0, 0.5, 1]),
        ([-math.inf, 2, math.inf], [0, 0, 1]),
        ([-math.inf, 2, 2], [0, 1, 1]),
    ],
)
def test_scores_are_rescaled(scores, expected):
    assert apply_scorer(lambda question, texts: iter(scores), "q", ["a", "b", "c"]) == expected


@pytest.mark.parametrize(
    ("result", "message"),
    [([1], "1 scores for 2"), ([1, math.nan], r"NaN for texts\[1\]"), (None, "NoneType"), ([[1], [2]], "flat list")],
)
def test_an_invalid_scorer_result_raises(result, message):
    with pytest.raises(InvalidSetting, match=message):
        apply_scorer(lambda question, texts: result, "q", ["a", "b"])


def test_a_transcript_without_full_stops_is_split_between_words():
    sentences = split_sentences("and then we said " * 500)
    assert max(map(len, sentences)) <= 1000
    assert all(sentence.endswith(" ") for sentence in sentences)
