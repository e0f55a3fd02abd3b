import math

import pytest
from langchain_core.documents import Document as LangChainDocument

from windowfit.documents import MAX_DOCUMENTS, Document, parse_documents
from windowfit.errors import InvalidInput


def test_strings_and_mappings():
    values = ["one", {"content": "two", "id": 7, "title": "Two", "score": 3, "whole": True, "colour": "ignored"}]
    assert parse_documents(iter(values)) == [Document("one", "d1"), Document("two", "7", "Two", 3.0, whole=True)]


def test_langchain_metadata_sets_only_id_title_and_score():
    metadata = {"source": "faq.md", "relevance_score": 0.4, "group": "sales", "required": True, "authority": "FDA"}
    assert parse_documents([LangChainDocument("one", id="a", metadata=metadata)]) == [
        Document("one", "a", "faq.md", 0.4)
    ]


@pytest.mark.parametrize("scores", [(0.9, 0.2), (0.2, 0.9)], ids=["similarities", "distances"])
def test_a_vector_stores_first_pair_is_its_best(scores):
    first, second = parse_documents(list(zip(map(LangChainDocument, "ab"), scores, strict=True)))
    assert first.score > second.score


def test_llamaindex_nodes():
    schema = pytest.importorskip("llama_index.core.schema")
    node = schema.TextNode(text="one", id_="n1", metadata={"file_name": "faq.md"})
    values = [schema.NodeWithScore(node=node, score=0.5), schema.Document(text="two", id_="n2")]
    assert parse_documents(values) == [Document("one", "n1", "faq.md", 0.5), Document("two", "n2")]


def test_ids_are_unique_and_explicit_ids_take_precedence():
    values = ["a", Document("b", "d1"), Document("c", "faq"), Document("d", "faq"), Document("e", "faq#2")]
    assert [document.id for document in parse_documents(values)] == ["d1#2", "d1", "faq", "faq#3", "faq#2"]


def test_nan_is_no_score():
    assert Document("a", score=math.nan).score is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("text", "must be a list"),
        ({"text": "a"}, "must be a list"),
        (LangChainDocument("a"), "must be a list"),
        (["a", None], r"documents\[1\]: NoneType is no document"),
        ([{"body": "a"}], r"documents\[0\]: It has no text"),
        ([{"text": b"a"}], "must be a string"),
        ([{"text": "a", "score": "high"}], "score must be a number"),
        ([{"text": "a", "authority": -1}], "0 or more"),
        ([{"text": "a", "required": "no"}], "true or false"),
        ([Document("a")] * (MAX_DOCUMENTS + 1), "past the limit"),
    ],
)
def test_invalid_documents_raise(values, message):
    with pytest.raises(InvalidInput, match=message):
        parse_documents(values)
