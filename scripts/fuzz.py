"""Fuzzes windowfit's parsers. It stops at any error other than a `WindowfitError`, and at any input that takes 10 s.

pip install atheris
python scripts/fuzz.py request|stream|macro|card [-max_total_time=SECONDS] [CORPUS_DIRECTORY]
"""

import copy
import json
import sys
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["windowfit"]):
    # These are imported lazily, so they must be named here to be instrumented.
    import windowfit.fitting.sections.base
    import windowfit.lore.files  # noqa: F401
    from windowfit import Budget, WindowfitError, count, fit, lore
    from windowfit.calls.response_writer import require_well_formed
    from windowfit.formats import get_format
    from windowfit.formats.framing import AwsEventStream, JsonArray
    from windowfit.formats.overflow import parse_overflow
    from windowfit.formats.registry import FORMATS
    from windowfit.formats.response import ResponseEnd, Usage

    for registered_format in FORMATS:  # The same applies to the request and response modules of each format.
        registered_format.load_request_class()
        registered_format.create_response_parser()

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from conversations import (  # noqa: E402
    APIS,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    build_tool_definition,
    generate_png,
    generate_table,
)
from upstream import RecordedRequest, ScriptedReply, render_reply  # noqa: E402

TURNS = [
    User("See.", generate_png()),
    ToolStep([generate_table(20), "Fine."], "Hm."),
    *build_chat_turns(2, 30),
    ToolStep([generate_table(30)]),
]
REQUESTS = {api: build_request_body(api, TURNS, tools=[build_tool_definition()]) for api in APIS}
ENTRY = {"id": 1, "keys": ["harbour"], "content": "@@depth 2\nA {{char}}.", "enabled": True, "extensions": {"depth": 1}}
BOOKS = [
    json.loads((ROOT / "examples" / "saltmere.json").read_bytes()),
    {"spec": "chara_card_v3", "data": {"name": "Tobin", "character_book": {"entries": [ENTRY], "scan_depth": 2}}},
    {"entries": {"0": {"uid": 0, "key": ["/harb.ur/i"], "content": "A.", "order": 1, "sticky": 2, "position": 4}}},
    {"lorebookVersion": 5, "entries": [{"keys": ["a & b"], "text": "A.", "contextConfig": {"budgetPriority": 1}}]},
    {"kind": "memory", "entries": [{"name": "A", "keywords": ["harb*"], "entry": "A.", "priority": 1, "weight": 1}]},
    {"type": "risu", "data": [{"key": "harbour, ferry", "content": "A.", "insertorder": 1, "mode": "normal"}]},
]
INVALID_VALUES = [
    None,
    True,
    -1,
    0,
    10**30,
    1e308,
    float("nan"),
    "",
    "\ud800",
    [],
    [None],
    [[]],
    {},
    {"type": {}},
    [{}],
]
MACRO_TOKENS = (
    "{{ }} :: : #if /if else setvar getvar addvar incvar random pick roll 2d6 == > && || ! x 1 - . e9 // trim char"
)
REGEX_TOKENS = "( ) [ ] ^ $ | * + ? { } , (? (?< \\ \\d \\p{L} \\u \\1 \\k<x>"
SYNTAX_TOKENS = [*MACRO_TOKENS.split(), *REGEX_TOKENS.split(), " ", "\n"]
FILE_SIGNATURES = [b"\x89PNG\r\n\x1a\n", b"PK\3\4", b'{"entries":']
MESSAGES = [{"role": "user", "content": "Who keeps the harbour lighthouse, x1?"}]


def iterate_locations(value):
    """Yield the container and the key or index of every nested value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_locations(value[key])


def mutate_json(original, provider):
    """Return a copy of `original` in which some values are invalid, random text, or copied from another location."""
    value = copy.deepcopy(original)
    for _ in range(provider.ConsumeIntInRange(1, 4)):
        locations = list(iterate_locations(value))
        parent, key = provider.PickValueInList(locations)
        source_parent, source_key = provider.PickValueInList(locations)
        replacements = [
            provider.PickValueInList(INVALID_VALUES),
            source_parent[source_key],
            provider.ConsumeUnicode(provider.ConsumeIntInRange(0, 24)),
        ]
        if isinstance(parent, dict):
            key = provider.PickValueInList([key, key, str(source_key), provider.ConsumeUnicodeNoSurrogates(12)])
        parent[key] = copy.deepcopy(provider.PickValueInList(replacements))
    return value


def fuzz_request(provider):
    api = provider.PickValueInList(list(REQUESTS))
    max_input = provider.ConsumeIntInRange(400, 1800)
    fitted = fit(mutate_json(REQUESTS[api], provider), Budget(max_input=max_input), api=api, facts=["It rains."])
    assert count(fitted.request, api=api).upper <= max_input
    assert str(fitted.report)


def build_stream_events(api):
    stream_request = RecordedRequest("POST", ":streamGenerateContent?alt=sse", {}, b"{}", api)
    frames = render_reply(ScriptedReply("A reply.", tool_call=("f", "{}"), reasoning="Hm."), stream_request).body
    return [json.loads(frame.partition("data: ")[-1]) for frame in frames if "[DONE]" not in frame]


def is_encodable(event):
    return isinstance(event, dict) and isinstance(event.get("type", ""), str) and event.get("type", "").isascii()


def fuzz_stream(provider):
    wire_format = get_format(provider.PickValueInList(list(REQUESTS)))
    framing = provider.PickValueInList([wire_format.create_sse_framing, JsonArray, AwsEventStream])()
    parser = wire_format.create_response_parser(output_limit=100)
    encoder = wire_format.create_response_encoder({}, "model")
    events = filter(is_encodable, mutate_json(build_stream_events(wire_format.name), provider))
    data = bytearray().join(framing.encode_event(event, is_first=index == 0) for index, event in enumerate(events))
    offset = provider.ConsumeIntInRange(0, len(data))
    data[offset : offset + provider.ConsumeIntInRange(0, 8)] = provider.ConsumeBytes(8)
    frames = [*framing.feed(bytes(data[:offset])), *framing.feed(bytes(data[offset:])), *framing.flush()]
    assert b"".join(frame.raw for frame in frames) == data
    for frame in frames:
        parse_overflow(400, frame.raw)
        if frame.event:
            parser.parse_event(frame.event)
            encoder.observe_event(frame.event)
    assert isinstance(parser.text + (parser.stop_reason or ""), str)
    with require_well_formed():
        end = ResponseEnd(encoder.length_stop_reason, parser.usage or Usage(), parser.get_tool_calls())
        for event in [*encoder.encode_text("More."), *encoder.encode_end(end)]:
            framing.encode_event(event, is_first=False)


def generate_syntax(provider, token_count):
    return "".join(provider.PickValueInList(SYNTAX_TOKENS) for _ in range(token_count))


def fuzz_macro(provider):
    macro_entry = ENTRY | {"content": generate_syntax(provider, 24), "constant": True}
    regex_entry = ENTRY | {"keys": [f"/{generate_syntax(provider, 8)}/"]}
    check_book(lore.load({"entries": [macro_entry, regex_entry]}))


def fuzz_card(provider):
    # Five of eight inputs are mutated JSON, and the others are random bytes after a file signature.
    signature = provider.PickValueInList([None] * 5 + FILE_SIGNATURES)
    if signature:
        check_book(lore.load(signature + provider.ConsumeBytes(4096)))
    else:
        check_book(lore.load(mutate_json(provider.PickValueInList(BOOKS), provider)))


def check_book(book):
    lore.check(book)
    assert str(fit({"model": "gpt-4o", "messages": MESSAGES}, lore=lore.Lore([book])).report)


TARGETS = {"request": fuzz_request, "stream": fuzz_stream, "macro": fuzz_macro, "card": fuzz_card}


def main(target_name, *fuzzer_options):
    target = TARGETS[target_name]

    def run_input(data):
        with suppress(WindowfitError):
            target(atheris.FuzzedDataProvider(data))

    atheris.Setup([sys.argv[0], "-timeout=10", "-len_control=0", "-max_len=256", *fuzzer_options], run_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
