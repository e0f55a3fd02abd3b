"""A reply's citations refer to the client's request, and those that the client sends back refer to the fitted one."""

import asyncio
import base64
import json
from contextlib import closing

import anthropic
import httpx
import pytest
from calls.citing_provider import (
    ANSWER,
    Location,
    check_citations,
    cite_location,
    cite_text,
    convert_from_converse,
    convert_to_converse,
    encode_location,
    find_location,
    get_content,
    list_citations,
    list_sources,
    parse_converse_location,
    parse_location,
)
from calls.sdks import MODELS, create_bedrock_client
from conversations import generate_prose
from counting.test_media_metadata import build_pdf
from proxies import run_proxy_thread
from upstream import RawResponse, ScriptedReply

from windowfit import Budget, fit, wrap
from windowfit.proxy import ProxySettings

EVIDENCE = "The spare key lies beneath the green watering can."
QUESTION = "Where does the spare key lie?"
SETTINGS = {"max_input": 2500, "discover": False, "inline_documents": ["attachments"]}
REQUEST_FIELDS = {"model": MODELS["anthropic"], "max_tokens": 100}
ENABLED = {"enabled": True}
each_mode = pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])


def build_paragraphs(count, seed=0, evidence_index=None):
    paragraphs = [generate_prose(60, 1000 * seed + index) for index in range(count)]
    if evidence_index is not None:
        paragraphs[evidence_index] += f" {EVIDENCE}"
    return paragraphs


def build_text(text, *locations):
    citations = {"citations": list(map(encode_location, locations))} if locations else {}
    return {"type": "text", "text": text, **citations}


def build_search_result(texts):
    """All results have the same labels, like the chunks of one page."""
    content = list(map(build_text, texts))
    return {"type": "search_result", "source": "kb", "title": "Manual", "content": content, "citations": ENABLED}


def build_document(content, title="Manual"):
    source = {"type": "text", "media_type": "text/plain", "data": content}
    if isinstance(content, list):
        source = {"type": "content", "content": list(map(build_text, content))}
    return {"type": "document", "title": title, "source": source, "citations": ENABLED}


def build_question(*sources):
    return {"role": "user", "content": [*sources, build_text(QUESTION)]}


def build_search_results():
    return [build_search_result(build_paragraphs(8, seed, 5 if seed == 17 else None)) for seed in range(24)]


def build_tool_messages(results):
    call = {"type": "tool_use", "id": "toolu_1", "name": "search", "input": {"query": "spare key"}}
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "toolu_1", "content": results}]},
    ]


def build_cited_turns(build_source, turn_count=20):
    """Return turns whose replies each cite the last paragraph of their own source."""
    messages = []
    for seed in range(turn_count):
        paragraphs = [*build_paragraphs(2, seed), f"Shed {seed} is locked."]
        messages.append({"role": "user", "content": [build_source(paragraphs), build_text(f"Is shed {seed} open?")]})
        reply = build_text(generate_prose(80, seed), find_location(messages, paragraphs[-1]))
        messages.append({"role": "assistant", "content": [reply]})
    return messages


def build_plain_document(paragraphs):
    return build_document("\n\n".join(paragraphs))


SCENARIOS = {
    "search results": lambda: [build_question(*build_search_results())],
    "tool result": lambda: build_tool_messages(build_search_results()),
    "plain document": lambda: [build_question(build_plain_document(build_paragraphs(120, evidence_index=90)))],
    "document of blocks": lambda: [build_question(build_document(build_paragraphs(120, evidence_index=90)))],
    "dropped turns": lambda: [*build_cited_turns(build_plain_document), build_question(build_document(EVIDENCE))],
}


def send_messages(server, messages, stream=False, kind="wrap", **settings):
    """Return the locations of the citations that the official SDK reads in the reply to `messages`."""
    budget = Budget(**SETTINGS | settings)
    request = REQUEST_FIELDS | {"messages": messages}
    options = {"base_url": server.url, "api_key": "k", "max_retries": 0}

    def send_request(client):
        if not stream:
            return client.messages.create(**request)
        with client.messages.stream(**request) as events:
            return events.get_final_message()

    async def asend_request():
        async with anthropic.AsyncAnthropic(**options) as client:
            if not stream:
                return await wrap(client, budget).messages.create(**request)
            async with wrap(client, budget).messages.stream(**request) as events:
                return await events.get_final_message()

    if kind == "proxy":
        with (
            run_proxy_thread(ProxySettings(upstream=server.url, budget=budget, port=0, store=None)) as proxy,
            anthropic.Anthropic(**options | {"base_url": proxy.url}) as client,
        ):
            reply = send_request(client)
    elif kind == "async":
        reply = asyncio.run(asend_request())
    else:
        reply = send_request(wrap(server.register_client(anthropic.Anthropic(**options)), budget))
    assert reply.content[0].text.startswith(ANSWER)
    return list(map(parse_location, list_citations([reply.model_dump(warnings=False)])))


@each_mode
@pytest.mark.parametrize("kind", ["wrap", "async", "proxy"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_citations_refer_to_the_clients_request(server, scenario, kind, stream, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    messages = SCENARIOS[scenario]()
    server.default = cite_text(EVIDENCE)

    locations = send_messages(server, messages, stream, kind)

    assert locations == [find_location(messages, EVIDENCE)]
    assert locations != [find_location(server.calls[0].json["messages"], EVIDENCE)]


@each_mode
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_converse_citations_refer_to_the_clients_request(server, scenario, stream):
    messages = SCENARIOS[scenario]()
    if scenario == "tool result":  # Converse shortens each text of a result, and removes no result.
        messages = build_tool_messages([build_search_result(build_paragraphs(120, evidence_index=90))])
    server.default = cite_text(EVIDENCE)
    client = wrap(server.register_client(create_bedrock_client(server.url)), Budget(**SETTINGS))
    request = {"modelId": MODELS["bedrock-converse"], "messages": convert_to_converse(messages)}

    if stream:
        with closing(client.converse_stream(**request)["stream"]) as events:
            deltas = [event["contentBlockDelta"]["delta"] for event in events if "contentBlockDelta" in event]
        [citation] = [delta["citation"] for delta in deltas if "citation" in delta]
    else:
        [block] = client.converse(**request)["output"]["message"]["content"]
        [citation] = block["citationsContent"]["citations"]

    location = parse_converse_location(citation)
    assert location == find_location(messages, EVIDENCE)
    assert location != find_location(convert_from_converse(server.calls[0].json["messages"]), EVIDENCE)


def test_search_results_are_mapped_under_default_settings(server):
    messages = SCENARIOS["search results"]()
    server.default = cite_text(EVIDENCE)
    assert send_messages(server, messages, inline_documents=()) == [find_location(messages, EVIDENCE)]


def test_equal_sources_keep_their_own_indexes(server):
    messages = [*build_cited_turns(lambda texts: build_document([EVIDENCE, texts[-1]]), 40), build_question()]
    messages[-1]["content"].insert(0, messages[0]["content"][0])
    server.default = cite_text(EVIDENCE)
    assert [location.index for location in send_messages(server, messages)] == [40]


def test_a_repeated_phrase_is_located_by_its_context(server):
    paragraphs = [f"Paint the watering can. {paragraph}" for paragraph in build_paragraphs(120, evidence_index=90)]
    document = build_plain_document(paragraphs)
    offset = EVIDENCE.index("watering can.")

    def cite_phrase(request):
        sentence = find_location(request.json["messages"], EVIDENCE)
        return cite_location(sentence._replace(start=sentence.start + offset, text=EVIDENCE[offset:]))(request)

    server.default = cite_phrase
    [location] = send_messages(server, [build_question(document)])
    assert location.start == get_content(document).index(EVIDENCE) + offset


@pytest.mark.parametrize("indent", [1, 4])
def test_reformatted_json_is_located_by_its_values(server, indent):
    records = [{"id": f"shed{index}", "note": note} for index, note in enumerate(build_paragraphs(120, 0, 90))]
    document = build_document(json.dumps(records, indent=indent))

    def cite_record(request):
        text = get_content(list_sources(request.json["messages"], "document")[0])
        return cite_text(text[text.index("shed90") : text.index(EVIDENCE) + len(EVIDENCE)])(request)

    server.default = cite_record
    [location] = send_messages(server, [build_question(document)])
    assert location.text == get_content(document)[location.start : location.stop]
    assert "shed90" in location.text
    assert EVIDENCE in location.text
    assert "shed91" not in location.text


@each_mode
def test_the_text_of_a_pdf_is_cited_by_its_page(server, stream):
    pages = build_paragraphs(60, evidence_index=41)
    data = base64.b64encode(build_pdf(*(f"BT /F 12 Tf ({page}) Tj ET".encode() for page in pages))).decode()
    document = build_document("") | {"source": {"type": "base64", "media_type": "application/pdf", "data": data}}
    server.default = cite_text(EVIDENCE)
    assert send_messages(server, [build_question(document)], stream) == [Location("page_location", 0, 42, 43, EVIDENCE)]


@each_mode
def test_a_citation_of_only_a_marker_is_removed(server, stream):
    server.default = cite_text("passages omitted]")
    assert send_messages(server, SCENARIOS["search results"](), stream) == []


def test_a_document_that_is_fetched_during_the_reply_follows_the_clients_documents(server):
    def cite_fetched_document(request):
        index = len(list_sources(request.json["messages"], "document"))
        return cite_location(Location("char_location", index, 0, 4, "News"))(request)

    server.default = cite_fetched_document
    assert send_messages(server, SCENARIOS["dropped turns"]()) == [Location("char_location", 21, 0, 4, "News")]


@each_mode
def test_each_round_of_an_expansion_is_mapped_from_its_own_request(server, stream):
    messages = SCENARIOS["plain document"]()
    server.script.append(cite_text(EVIDENCE, tool_call=("expand_context", '{"query": "lantern"}')))
    server.default = cite_text(EVIDENCE)

    assert send_messages(server, messages, stream, expand=True) == [find_location(messages, EVIDENCE)] * 2
    assert len({find_location(call.json["messages"], EVIDENCE) for call in server.calls}) == 2


@each_mode
def test_a_continued_reply_keeps_its_mapped_citation(server, stream):
    messages = SCENARIOS["search results"]()
    server.script.extend([cite_text(EVIDENCE, stop="length"), ScriptedReply(" And more.")])
    assert send_messages(server, messages, stream, on_length="continue") == [find_location(messages, EVIDENCE)]
    assert len(server.calls) == 2


@pytest.mark.parametrize("has_source", [False, True])
def test_a_response_keeps_its_bytes_if_no_source_changed(server, has_source):
    turns = [{"role": ("user", "assistant")[seed % 2], "content": generate_prose(200, seed)} for seed in range(40)]
    messages = [*turns, build_question(*[build_document(EVIDENCE)] if has_source else [])]
    content = [build_text(ANSWER, Location("char_location", 0, 0, 3, "The"))]
    body = json.dumps({"type": "message", "content": content, "stop_reason": "end_turn"}, indent=3).encode()
    server.default = RawResponse(body=body)
    client = wrap(server.register_client(httpx.Client()), Budget(**SETTINGS))

    response = client.post(f"{server.url}/v1/messages", json=REQUEST_FIELDS | {"messages": messages})

    assert len(server.calls[0].json["messages"]) < len(messages)
    assert response.content == body


@pytest.mark.parametrize("citation", [None, 3, {}, {"type": []}, {"type": "char_location", "document_index": "0"}])
def test_a_malformed_citation_is_forwarded(server, citation):
    messages = SCENARIOS["dropped turns"]()
    messages[-2]["content"][0]["citations"] = [citation]
    server.default = {"type": "message", "content": [7, {"type": "text", "text": ANSWER, "citations": [citation]}]}
    client = wrap(server.register_client(httpx.Client()), Budget(**SETTINGS))
    response = client.post(f"{server.url}/v1/messages", json=REQUEST_FIELDS | {"messages": messages})
    assert response.json() == server.default
    assert list_citations(server.calls[0].json["messages"])[-1] == citation


def fit_messages(messages, **settings):
    return fit(REQUEST_FIELDS | {"messages": messages}, Budget(**SETTINGS | settings)).request["messages"]


@pytest.mark.parametrize("max_input", [1500, 2500, 4000])
@pytest.mark.parametrize("build_source", [build_plain_document, build_document, build_search_result])
def test_citations_in_the_history_refer_to_the_fitted_request(build_source, max_input):
    messages = [*build_cited_turns(build_source), build_question()]
    original_text = json.dumps(messages)

    fitted_messages = fit_messages(messages, max_input=max_input, inline_documents=())

    check_citations(fitted_messages)
    assert list_citations(fitted_messages)[-1]["cited_text"] == "Shed 19 is locked."
    assert json.dumps(messages) == original_text


def test_citations_that_are_sdk_objects_are_mapped():
    messages = [*build_cited_turns(build_plain_document), build_question()]
    for message in messages[1::2]:
        [block] = message["content"]
        block["citations"] = [anthropic.types.CitationCharLocation(**citation) for citation in block["citations"]]
    fitted_messages = fit_messages(messages)
    assert list_citations(fitted_messages)
    check_citations(fitted_messages)


def test_a_citation_in_the_history_follows_its_text_into_an_excerpt():
    paragraphs = build_paragraphs(120, evidence_index=90)
    messages = [build_question(build_plain_document(paragraphs))]
    locations = [find_location(messages, text) for text in (EVIDENCE, "\n\n".join(paragraphs[20:70]))]
    messages += [{"role": "assistant", "content": [build_text(ANSWER, *locations)]}, build_question()]

    fitted_messages = fit_messages(messages)

    assert list(map(parse_location, list_citations(fitted_messages))) == [find_location(fitted_messages, EVIDENCE)]


def test_a_citation_of_a_dropped_web_search_is_removed():
    def build_turn(index, has_search):
        url = f"https://example.com/{index}"
        result = {"type": "web_search_result", "url": url, "title": "Sheds", "encrypted_content": f"content{index}"}
        search = [
            {"type": "server_tool_use", "id": f"srvtoolu_{index}", "name": "web_search", "input": {"query": "sheds"}},
            {"type": "web_search_tool_result", "tool_use_id": f"srvtoolu_{index}", "content": [result]},
        ]
        citation = {"type": "web_search_result_location", "url": url, "encrypted_index": "e", "cited_text": "Sheds"}
        text = build_text(generate_prose(200, index)) | {"citations": [citation]}
        return [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": [*search * has_search, text]}]

    turns = [*(build_turn(index, True) for index in range(30)), build_turn(5, False)]
    messages = fit_messages([*(message for turn in turns for message in turn), build_question()])

    check_citations(messages)
    assert list_citations(messages)[-1]["url"] == "https://example.com/29"
    assert "citations" not in messages[-2]["content"][0]


def test_citations_in_the_history_are_valid_after_stages(server):
    messages = SCENARIOS["search results"]()
    reply = {"role": "assistant", "content": [build_text(ANSWER, find_location(messages, EVIDENCE))]}
    server.default = ANSWER

    send_messages(server, [*messages, reply, build_question()], overflow="stages", max_input=6000)

    assert len(server.calls) > 1
    check_citations(server.calls[-1].json["messages"])
