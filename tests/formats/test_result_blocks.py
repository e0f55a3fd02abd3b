"""Tool results that consist of blocks or an object are shortened, and stay valid in their format."""

import copy
import json

import pytest
from anthropic.types import DocumentBlockParam, SearchResultBlockParam
from pydantic import TypeAdapter

from windowfit import Budget, count, fit

QUESTION = "When does the Zephyr voucher expire?"
EVIDENCE = "The Zephyr voucher expires after 41 days."
BREAKPOINT = {"cache_control": {"type": "ephemeral"}}


def build_texts(text_count=40, evidence_index=23):
    texts = [
        " ".join(f"Depot {index} loads crate {index * 31 + row} onto barge {row} at dawn." for row in range(8))
        for index in range(text_count)
    ]
    texts[evidence_index] += f" {EVIDENCE}"
    return texts


def build_search_result(index, text):
    content = [{"type": "text", "text": text}]
    fields = {"source": f"kb/{index}", "title": f"Bulletin {index}", "citations": {"enabled": True}}
    return {"type": "search_result", "content": content, **fields}


def build_anthropic_request(blocks):
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]},
    ]
    return {"model": "claude-sonnet-4-5", "max_tokens": 500, "messages": messages}


def fit_within(request, max_input, **options):
    original = copy.deepcopy(request)
    fitted = fit(request, Budget(max_input=max_input), **options)
    assert request == original
    assert count(fitted.request, **options).upper <= max_input
    assert [cut.action for cut in fitted.report.cuts] == ["shortened"]
    return fitted.request


def fit_blocks(blocks, max_input):
    [result] = fit_within(build_anthropic_request(blocks), max_input)["messages"][-1]["content"]
    return result["content"]


def test_search_results_keep_their_source_title_and_citations():
    texts = build_texts()
    blocks = [build_search_result(index, text) for index, text in enumerate(texts)]
    blocks[-1] |= BREAKPOINT

    sent_blocks = fit_blocks(blocks, 900)

    assert EVIDENCE in json.dumps(next(block for block in sent_blocks if block["source"] == "kb/23"))
    assert f"of {len(blocks)} results omitted" in sent_blocks[-1]["content"][-1]["text"]
    assert sent_blocks[-1]["cache_control"] == BREAKPOINT["cache_control"]
    for block in sent_blocks:
        TypeAdapter(SearchResultBlockParam).validate_python(block)
        index = int(block["source"].removeprefix("kb/"))
        assert (block["title"], block["citations"]) == (f"Bulletin {index}", {"enabled": True})
        assert f"Depot {index} " in block["content"][0]["text"] or EVIDENCE in block["content"][0]["text"]


@pytest.mark.parametrize("source_type", ["text", "content"])
def test_document_keeps_its_fields_and_its_source_type(source_type):
    sources = {
        "text": {"type": "text", "media_type": "text/plain", "data": "\n\n".join(build_texts())},
        "content": {"type": "content", "content": [{"type": "text", "text": text} for text in build_texts()]},
    }
    fields = {"type": "document", "title": "Rules", "context": "From 2024", "citations": {"enabled": True}}

    [block] = fit_blocks([{**fields, "source": sources[source_type]}], 900)

    TypeAdapter(DocumentBlockParam).validate_python(block)
    assert block.items() >= fields.items()
    assert block["source"]["type"] == source_type
    assert EVIDENCE in json.dumps(block)


@pytest.mark.parametrize("api", ["anthropic", "openai-chat", "openai-responses"])
def test_many_text_blocks_are_ranked_together(api):
    block_type = "input_text" if api == "openai-responses" else "text"
    blocks = [{"type": block_type, "text": text} for text in build_texts(200)]
    question = {"role": "user", "content": QUESTION}
    function = {"name": "search", "arguments": "{}"}
    chat_messages = [
        {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": blocks},
    ]
    items = [
        {"type": "function_call", "call_id": "a", **function},
        {"type": "function_call_output", "call_id": "a", "output": blocks},
    ]
    requests = {
        "anthropic": build_anthropic_request(blocks),
        "openai-chat": {"model": "gpt-4o", "messages": [question, *chat_messages]},
        "openai-responses": {"model": "gpt-4o", "input": [question, *items]},
    }

    assert EVIDENCE in json.dumps(fit_within(requests[api], 900))


@pytest.mark.parametrize("response", [{"output": "\n\n".join(build_texts())}, {"hits": build_texts(), "total": 40}])
def test_gemini_response_stays_an_object_with_its_keys(response):
    contents = [
        {"role": "user", "parts": [{"text": QUESTION}]},
        {"role": "model", "parts": [{"functionCall": {"name": "search", "args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "search", "response": response}}]},
    ]

    [part] = fit_within({"contents": contents}, 900, model="gemini-2.5-flash")["contents"][-1]["parts"]

    assert part["functionResponse"]["response"].keys() == response.keys()
    assert EVIDENCE in json.dumps(part)
