"""A provider that cites by index, and validates the citations that it is sent. It shares no code with the product."""

import json
from typing import NamedTuple

from upstream import AWS_STREAM_HEADERS, RawResponse, ScriptedReply, render_reply
from upstream_formats import encode_aws_frame

ANSWER = "Here it is."
_CONVERSE_LOCATIONS = {
    "search_result_location": ("searchResultLocation", "searchResultIndex"),
    "content_block_location": ("documentChunk", "documentIndex"),
    "char_location": ("documentChar", "documentIndex"),
}


class Location(NamedTuple):
    type: str
    index: int
    start: int
    stop: int
    text: str


def list_sources(messages, block_type):
    """Return the blocks of `block_type` in the Anthropic `messages`, in the order in which the provider counts them."""
    sources = []
    for item in messages if isinstance(messages, list) else [messages]:
        if isinstance(item, dict):
            sources += [item] if item.get("type") == block_type else list_sources(item.get("content"), block_type)
    return sources


def get_content(source):
    """Return the text of a plain document, or else the list of the texts of its blocks."""
    if source["type"] == "document" and source["source"]["type"] != "content":
        return source["source"]["data"]
    return [block["text"] for block in source.get("content") or source["source"]["content"]]


def find_location(messages, text):
    """Return the location of the last source that contains `text`."""
    locations = []
    for block_type, name in (("search_result", "search_result_location"), ("document", "content_block_location")):
        for index, source in enumerate(list_sources(messages, block_type)):
            content = get_content(source)
            if isinstance(content, list):
                found = [(start, block) for start, block in enumerate(content) if text in block]
                locations += [Location(name, index, start, start + 1, block) for start, block in found]
            elif (start := content.rfind(text)) >= 0:
                locations.append(Location("char_location", index, start, start + len(text), text))
    return locations[-1]


def _list_keys(location_type):
    index_key = "search_result_index" if location_type == "search_result_location" else "document_index"
    suffix = {"char_location": "char_index", "page_location": "page_number"}.get(location_type, "block_index")
    return "type", index_key, f"start_{suffix}", f"end_{suffix}", "cited_text"


def encode_location(location):
    labels = {"source": "kb", "title": None} if "search" in location.type else {"document_title": None}
    return dict(zip(_list_keys(location.type), location, strict=True)) | labels


def parse_location(citation):
    return Location(*(citation[key] for key in _list_keys(citation["type"])))


def list_citations(messages):
    blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
    return [citation for block in blocks if block["type"] == "text" for citation in block.get("citations") or ()]


def check_citations(messages):
    """Assert that each citation has its text, at its range, in a source that does not follow its message."""
    for count, message in enumerate(messages, 1):
        for citation in list_citations([message]):
            if citation["type"] == "web_search_result_location":
                assert citation["url"] in [item["url"] for item in list_sources(messages[:count], "web_search_result")]
                continue
            location = parse_location(citation)
            sources = list_sources(messages[:count], "search_result" if "search" in location.type else "document")
            assert "".join(get_content(sources[location.index])[location.start : location.stop]) == location.text


def cite_text(text, **reply_fields):
    """Return a step of `Upstream` that cites `text` where the received request has it."""

    def build_response(request):
        messages = request.json["messages"]
        if request.api == "bedrock-converse":
            messages = convert_from_converse(messages)
        check_citations(messages)
        return cite_location(find_location(messages, text), **reply_fields)(request)

    return build_response


def cite_location(location, **reply_fields):
    """Return a step of `Upstream` whose first text has a citation of `location`."""

    def build_response(request):
        response = render_reply(ScriptedReply(ANSWER, **reply_fields), request)
        if request.api == "bedrock-converse":
            return _add_converse_citation(response, encode_converse_location(location))
        citation = encode_location(location)
        if isinstance(response.body, dict):
            response.body["content"][0]["citations"] = [citation]
        else:
            delta = {"type": "citations_delta", "citation": citation}
            event = json.dumps({"type": "content_block_delta", "index": 0, "delta": delta})
            index = next(index for index, chunk in enumerate(response.body) if "text_delta" in chunk)
            response.body.insert(index, f"event: content_block_delta\ndata: {event}\n\n")
        return response

    return build_response


def _add_converse_citation(response, citation):
    if isinstance(response.body, dict):
        block = {"citationsContent": {"content": [{"text": ANSWER}], "citations": [citation]}}
        response.body["output"]["message"]["content"] = [block]
        return response
    start, *frames = response.body
    frame = encode_aws_frame({"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"citation": citation}}})
    return RawResponse(200, [start, frame, *frames], AWS_STREAM_HEADERS)


def encode_converse_location(location):
    name, index_key = _CONVERSE_LOCATIONS[location.type]
    position = {index_key: location.index, "start": location.start, "end": location.stop}
    return {"sourceContent": [{"text": location.text}], "location": {name: position}}


def parse_converse_location(citation):
    [(name, position)] = citation["location"].items()
    [(location_type, index_key)] = [(key, value[1]) for key, value in _CONVERSE_LOCATIONS.items() if value[0] == name]
    text = "".join(block["text"] for block in citation["sourceContent"])
    return Location(location_type, position[index_key], position["start"], position["end"], text)


def convert_to_converse(item):
    """Return Anthropic messages, or a part of them, in the format of Converse."""
    match item:
        case list():
            return list(map(convert_to_converse, item))
        case str():
            return [{"text": item}]
        case {"role": role, "content": content}:
            return {"role": role, "content": convert_to_converse(content)}
        case {"type": "text", "text": text, "citations": citations}:
            citations = [encode_converse_location(parse_location(citation)) for citation in citations]
            return {"citationsContent": {"content": [{"text": text}], "citations": citations}}
        case {"type": "text", "text": text}:
            return {"text": text}
        case {"type": "tool_use"}:
            return {"toolUse": {"toolUseId": item["id"], "name": item["name"], "input": item["input"]}}
        case {"type": "tool_result", "content": content}:
            return {"toolResult": {"toolUseId": item["tool_use_id"], "content": convert_to_converse(content)}}
        case {"type": "search_result", "content": content, **fields}:
            return {"searchResult": fields | {"content": convert_to_converse(content)}}
    content = get_content(item)
    source = {"text": content} if isinstance(content, str) else {"content": [{"text": text} for text in content]}
    return {"document": {"name": item["title"], "source": source, "citations": item["citations"]}}


def convert_from_converse(item):
    """Return the sources and citations of Converse messages, or of a part of them, in Anthropic's format."""
    match item:
        case list():
            return list(map(convert_from_converse, item))
        case {"role": _, "content": content} | {"toolResult": {"content": content}}:
            return {"type": "container", "content": convert_from_converse(content)}
        case {"citationsContent": {"citations": citations}}:
            return {"type": "text", "citations": [encode_location(parse_converse_location(item)) for item in citations]}
        case {"searchResult": result}:
            return {"type": "search_result", "content": result["content"]}
        case {"document": {"source": {"text": text}}}:
            return {"type": "document", "source": {"type": "text", "data": text}}
        case {"document": {"source": {"content": content}}}:
            return {"type": "document", "source": {"type": "content", "content": content}}
    return {"type": "other"}
