"""Token counts of whole requests."""

import base64
import enum
import io
import json
import random
import struct
import wave
import zlib

import pypdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from windowfit.counting import get_token_counter
from windowfit.errors import InvalidInput
from windowfit.messages import Media, Message, Opaque, Prompt, Reasoning, Schema, Tool, ToolCall, ToolResult

MODELS = [
    ("gpt-4o", "openai-chat"),
    ("gpt-5", "openai-responses"),
    ("claude-sonnet-4-6", "anthropic"),
    ("gemini-3-flash", "gemini"),
    ("house-model", "openai-chat"),
]
parametrize_models = pytest.mark.parametrize(("model", "api"), MODELS)
PROSE = "The keeper trimmed the wick and wrote down the weather. " * 100
QUESTION = Message("user", ("Will it rain?",))


def count_request(model, api, *messages, **fields):
    return get_token_counter(model, api).count_prompt(Prompt(api, list(messages), **fields))


def build_function_tool(parameters, name="forecast", description="Tells the weather."):
    return Tool(name, description, parameters, {})


def build_base64_png(width, height, padding_bytes=0):
    def build_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = build_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0))
    return base64.b64encode(
        b"\x89PNG\r\n\x1a\n" + header + build_chunk(b"IDAT", bytes(padding_bytes)) + build_chunk(b"IEND", b"")
    ).decode()


def count_attachment(model, media):
    size_with_media = count_request(model, "openai-chat", Message("user", ("Look.", media)))
    return size_with_media.tokens - count_request(model, "openai-chat", Message("user", ("Look.",))).tokens


def test_plain_openai_chat_count_is_exact():
    size = count_request("gpt-4o", "openai-chat", Message("system", ("Be brief.",)), QUESTION)
    assert (size.tokens, size.upper, size.exact) == (18, 18, True)
    nonzero_sections = {name: tokens for name, tokens in size.sections.items() if tokens}
    assert nonzero_sections == {"instructions": 7, "question": 8, "history": 3}


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("claude-sonnet-4-5", {}),
        ("gpt-7", {}),
        (None, {}),
        ("gpt-4o", {"tools": (build_function_tool(None),)}),
        ("gpt-4o", {"schema": Schema("reply", "", {})}),
        ("gpt-4o", {"server_input_fields": ("conversation",)}),
    ],
)
def test_estimate_is_not_marked_exact(model, fields):
    assert not count_request(model, "openai-chat", QUESTION, **fields).exact


def test_server_side_input_adds_a_note():
    size = count_request("gpt-4o", "openai-responses", QUESTION, server_input_fields=("previous_response_id",))
    assert "previous_response_id" in size.notes[0]


@pytest.mark.parametrize(
    ("base_name", "names"),
    [
        ("gpt-4o", ["openai/gpt-4o", "GPT-4o-2024-08-06", "ft:gpt-4o-2024-08-06:acme::9x", "chatgpt-4o-latest"]),
        ("gpt-3.5-turbo", ["gpt-35-turbo", "azure/gpt-35-turbo-16k", "gpt-4-0613", "gpt-4-32k", "gpt-4-1106-preview"]),
        ("gpt-5.6", ["openai.gpt-5.6-luna", "gpt-6"]),
        ("o3", ["openai/o3-2025-04-16", "o4-mini"]),
        ("claude-sonnet-4-5", ["us.anthropic.claude-sonnet-4-5-20250929-v1:0", "anthropic/claude-4.5-sonnet"]),
        ("claude-sonnet-4-0", ["claude-sonnet-4-20250514", "claude-sonnet-4@20250514"]),
        ("claude-opus-4-8", ["claude-opus-4-10", "claude-sonnet-7", "claude-fable-5"]),
        ("gemini-3-flash", ["models/gemini-3-pro-preview", "gemini-4-argon", "gemini-flash-latest"]),
        ("house-model", ["openai/my-model", "gpt-j-6b", "llama2:7b", "mixtral-8x7b", "photo1"]),
        ("qwen3-32b", ["qwen3-14b-claude-4.5-opus-distill", "Qwen/Qwen3-8B"]),
    ],
)
def test_affixed_and_future_names_resolve_to_their_family(base_name, names):
    def count_tokens(model):
        return count_request(
            model, "openai-chat", Message("user", ("प्रकाशस्तंभ 1234",)), tools=(build_function_tool(None),)
        ).tokens

    assert {name: count_tokens(name) for name in names} == dict.fromkeys(names, count_tokens(base_name))


@parametrize_models
def test_each_part_is_counted_in_its_section(model, api):
    prose_tokens = get_token_counter(model, api).count_estimate(PROSE)
    call = Message("assistant", (ToolCall("1", "forecast", json.dumps({"text": PROSE})),))
    result = Message("tool", (ToolResult("1", "forecast", (PROSE,)),))
    late_instruction = Message("system", (PROSE,))
    size = count_request(
        model, api, QUESTION, late_instruction, Message("user", (PROSE,)), call, result,
        instructions=(PROSE,), tools=(build_function_tool(None, description=PROSE),),
    )  # fmt: skip
    assert size.sections["instructions"] == pytest.approx(2 * prose_tokens, rel=0.02)
    assert size.sections["question"] == pytest.approx(prose_tokens, rel=0.02)
    assert size.sections["tool_results"] == prose_tokens
    assert size.sections["history"] > 0.9 * prose_tokens
    assert size.sections["tools"] > 0.9 * prose_tokens


@pytest.mark.parametrize(("model", "api"), MODELS[1:])
def test_reasoning_of_the_current_turn_is_counted(model, api):
    reasoning_message = Message("assistant", (Reasoning(PROSE, "x" * 8000), ToolCall("1", "forecast", "{}")))
    assert (
        count_request(model, api, QUESTION, reasoning_message).upper > count_request(model, api, QUESTION).upper + 1000
    )


def test_old_reasoning_is_counted_only_if_the_model_keeps_it():
    turns = (QUESTION, Message("assistant", (Reasoning(PROSE, "seal"), "Yes.")), QUESTION)
    assert count_request("claude-sonnet-4-5", "anthropic", *turns).upper < 100
    assert count_request("claude-sonnet-4-6", "anthropic", *turns).tokens > 1000


def test_encrypted_content_is_estimated_by_its_decrypted_size():
    encrypted_content = base64.b64encode(random.Random(0).randbytes(30_000)).decode()
    item = Opaque("compaction", f'{{"type":"compaction","encrypted_content":"{encrypted_content}"}}')
    assert 30_000 / 5 < count_request("gpt-5", "openai-responses", Message("system", (item,))).upper < 30_000 / 2


def test_deferred_tool_is_not_counted_and_built_in_tool_is():
    counter = get_token_counter("claude-sonnet-4-5", "anthropic")
    assert counter.count_tool(Tool("forecast", PROSE, None, {}, is_deferred=True)) == 0
    assert counter.count_tool(Tool("edit", "", None, {"type": "text_editor_20250728"}, "text_editor_20250728")) > 700


@parametrize_models
def test_base64_is_counted_as_text_in_a_result_but_not_in_an_image(model, api):
    data = build_base64_png(100, 100, padding_bytes=300_000)
    as_image = count_request(model, api, Message("tool", (ToolResult("1", "look", (Media("image", data),)),)))
    as_text = count_request(model, api, Message("tool", (ToolResult("1", "look", (data,)),)))
    assert as_image.upper < 1500
    assert as_text.tokens > 40_000


@pytest.mark.parametrize(
    ("model", "size", "detail", "tokens"),
    [
        ("gpt-4o", (1024, 1024), None, 765),
        ("gpt-4o", (2048, 4096), "high", 1105),
        ("gpt-4o", (4096, 8192), "low", 85),
        ("gpt-4o-mini", (100, 100), None, 8500),
        ("gpt-5.4", (6000, 6000), None, 3001),
        ("claude-sonnet-4-5", (280, 281), None, 114),
        ("claude-sonnet-4-5", (4000, 4000), None, 1572),
        ("claude-opus-4-7", (4000, 4000), None, 4788),
        ("gemini-2.0-flash", (384, 384), None, 258),
        ("gemini-3-flash", (50, 50), "MEDIA_RESOLUTION_LOW", 280),
    ],
)
def test_image_counts_follow_the_published_rules(model, size, detail, tokens):
    assert count_attachment(model, Media("image", build_base64_png(*size), detail=detail)) == tokens


@parametrize_models
def test_url_image_has_the_maximum_upper_bound(model, api):
    url_image_size = count_request(model, api, Message("user", (Media("image", None),)))
    assert "maximum" in url_image_size.notes[0]
    for size in [(1, 1), (1, 9000), (769, 2048), (5000, 5000)]:
        assert (
            count_request(model, api, Message("user", (Media("image", build_base64_png(*size)),))).upper
            <= url_image_size.upper
        )


@parametrize_models
@pytest.mark.parametrize("kind", ["audio", "video", "pdf", "file"])
@pytest.mark.parametrize("data", [None, b"unreadable" * 10_000], ids=["absent", "unreadable"])
def test_unreadable_attachment_is_estimated_with_a_note(model, api, kind, data):
    size = count_request(model, api, Message("user", (Media(kind, data),)))
    assert size.upper > 500
    assert len(size.notes) == 1


def test_openai_functions_are_counted_as_typescript():
    parameters = {
        "type": "object",
        "properties": {
            "place": {"$ref": "#/$defs/Place", "description": "Where."},
            "days": {"type": "array", "items": {"type": "integer"}},
            "unit": {"enum": ["C", "F"], "default": "C"},
        },
        "required": ["place"],
        "$defs": {"Place": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}},
    }
    expected_rendering = (
        "Be brief.\n\n# Tools\n\n## functions\n\nnamespace functions {\n\n"
        "// Tells the weather.\ntype forecast = (_: {\n"
        '// Where.\nplace: { city: string },\ndays?: number[],\nunit?: "C" | "F", // default: "C"\n}) => any;\n\n'
        "type stop = () => any;\n\n} // namespace functions"
    )
    tools = (build_function_tool(parameters), build_function_tool(None, "stop", ""))
    size = count_request("gpt-4o", "openai-chat", Message("system", ("Be brief.",)), QUESTION, tools=tools)
    assert (
        size.tokens
        == count_request("gpt-4o", "openai-chat", Message("system", (expected_rendering,)), QUESTION).tokens - 1
    )


def build_doubling_schema(depth, leaf):
    def build_level(level):
        return {"type": "object", "properties": {side: {"$ref": f"#/$defs/{level}"} for side in "ab"}}

    return {
        **build_level(0),
        "$defs": {**{str(level): build_level(level + 1) for level in range(depth)}, str(depth): leaf},
    }


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"again": {"$ref": "#"}}},
        {"type": "object", "properties": {"dangling": {"$ref": "#/nowhere/0"}, "external": {"$ref": "other.json"}}},
        build_doubling_schema(200, {"type": "string"}),
        build_doubling_schema(25, {"enum": ["word " * 20_000]}),
        {"type": "object", "properties": {"unit": {"enum": list(enum.StrEnum("Unit", "C F"))}}},
    ],
    ids=["recursive", "dangling", "exponential", "exponential text", "not plain JSON"],
)
def test_pathological_schemas_are_counted(schema):
    assert 30 < count_request("gpt-4o", "openai-chat", QUESTION, tools=(build_function_tool(schema),)).tokens < 400_000


@parametrize_models
def test_cyclic_schema_raises_an_error_that_names_the_tool(model, api):
    schema = {"type": "object"}
    schema["properties"] = {"again": schema}
    with pytest.raises(InvalidInput, match="'forecast'"):
        count_request(model, api, QUESTION, tools=(build_function_tool(schema),))


KEYWORDS = st.sampled_from(["type", "properties", "items", "required", "enum", "anyOf", "$ref", "default", "title"])
MALFORMED_SCHEMAS = st.recursive(
    st.sampled_from([None, True, 1.5, "object", "array", "#", "#/$defs/type", "\ud83d"]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYWORDS, children, max_size=4),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(MALFORMED_SCHEMAS)
def test_malformed_schemas_are_counted(subschema):
    schema = {"type": "object", "properties": {"field": subschema}, "required": subschema}
    size = count_request(
        "gpt-4o", "openai-chat", QUESTION, tools=(build_function_tool(schema),), schema=Schema("reply", "", schema)
    )
    assert size.sections["tools"] > 0
    assert size.sections["response_format"] > 0


TEXTS = st.text('ab 灯1\n"', max_size=30)
TEXT_MESSAGES = st.builds(
    Message, st.sampled_from(["system", "user", "assistant"]), st.lists(TEXTS, max_size=3).map(tuple)
)
ARGUMENTS = TEXTS | st.dictionaries(TEXTS, TEXTS, max_size=2).map(lambda value: json.dumps(value, indent=8))
NON_TEXT_PARTS = st.sampled_from([Reasoning("Hm.", "x" * 2000), Opaque("block", "{}"), Media("image", None)])


def build_tool_turn(arguments_and_outputs):
    calls = []
    result_messages = []
    for index, (arguments, output) in enumerate(arguments_and_outputs):
        calls.append(ToolCall(str(index), "look", arguments))
        result_messages.append(Message("tool", (ToolResult(str(index), "look", (output,)),)))
    return [Message("assistant", tuple(calls)), *result_messages]


TOOL_TURNS = st.lists(st.tuples(ARGUMENTS, TEXTS), min_size=1, max_size=3).map(build_tool_turn)
TURNS = TEXT_MESSAGES.map(lambda message: [message]) | TOOL_TURNS
NON_TEXT_TURNS = NON_TEXT_PARTS.map(lambda part: [Message("assistant", (part,))])


@parametrize_models
def test_sum_of_turns_and_tools_bounds_the_request(model, api):
    counter = get_token_counter(model, api)

    @settings(max_examples=40, derandomize=True, deadline=None)
    @given(st.lists(TURNS | NON_TEXT_TURNS, max_size=5), TOOL_TURNS, TEXTS)
    def check_bounds(old_turns, current_turn, description):
        first_tool = build_function_tool(None)
        second_tool = build_function_tool(None, "other", description)
        greeting = Message("user", ("Hello.",))
        history = [message for turn in old_turns for message in turn]
        size = count_request(model, api, greeting, *history, QUESTION, *current_turn, tools=(first_tool, second_tool))
        sum_of_parts = (
            count_request(model, api, greeting, QUESTION, tools=(first_tool,)).upper
            + counter.count_tool(second_tool)
            + sum(counter.count_turn(turn, False) for turn in old_turns)
            + counter.count_turn(current_turn, True)
        )
        assert sum_of_parts - len(old_turns) - 25 <= size.upper <= sum_of_parts
        assert sum(size.sections.values()) == size.tokens <= size.upper
        assert min(size.sections.values()) >= 0

    check_bounds()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(TURNS)
def test_turn_count_covers_its_texts_and_framing(turn):
    counter = get_token_counter("gpt-4o", "openai-chat")
    framing_tokens = 4

    def count_min_tokens(message):
        texts = [part if isinstance(part, str) else "".join(getattr(part, "content", ())) for part in message.parts]
        call_tokens = sum(
            counter.count_estimate(part.name) + counter.count_estimate(part.arguments)
            for part in message.parts
            if type(part) is ToolCall
        )
        return framing_tokens + counter.count_estimate("".join(texts)) + call_tokens

    assert counter.count_turn(turn, True) >= sum(map(count_min_tokens, turn))


@pytest.fixture
def template_counter(tmp_path):
    """A counter whose tokenizer has one token per word, and whose template adds three tokens per message."""
    pytest.importorskip("tokenizers")
    model = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
    spec = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "open {{ m.role }} {{ m.content }} close {% endfor %}open assistant"
    )
    return get_token_counter("house-model", "openai-chat", tmp_path)


def test_chat_template_gives_the_exact_total(template_counter):
    size = template_counter.count_prompt(Prompt("openai-chat", [QUESTION, Message("assistant", ("No.",)), QUESTION]))
    assert (size.tokens, size.upper, size.exact) == (18, 18, True)
    assert (size.sections["question"], size.sections["history"]) == (6, 12)
    assert template_counter.count_turn([QUESTION], False) == 6


def test_tools_that_a_template_ignores_count_as_zero(template_counter):
    assert (
        template_counter.count_prompt(Prompt("openai-chat", [QUESTION], tools=(build_function_tool(None),))).sections[
            "tools"
        ]
        == 0
    )


def test_input_that_a_template_cannot_render_is_estimated(template_counter):
    rejected_size = template_counter.count_prompt(Prompt("openai-chat", [QUESTION], instructions=("Be brief.",)))
    size_with_image = template_counter.count_prompt(
        Prompt("openai-chat", [Message("user", ("Look.", Media("image", build_base64_png(280, 280))))])
    )
    assert (rejected_size.exact, size_with_image.exact) == (False, False)
    assert "no chat template" in rejected_size.notes[0]
    assert size_with_image.upper > size_with_image.tokens > 100


def test_audio_is_counted_per_second_and_pdf_per_page():
    wav_file = io.BytesIO()
    with wave.open(wav_file, "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(bytes(10 * 8000))
    pdf_file = io.BytesIO()
    writer = pypdf.PdfWriter()
    for _ in range(3):
        writer.add_blank_page(612, 792)
    writer.write(pdf_file)
    assert count_attachment("gemini-3-flash", Media("audio", wav_file.getvalue())) == 10 * 32
    assert count_attachment("gemini-3-flash", Media("pdf", pdf_file.getvalue())) == pytest.approx(3 * 560, abs=3)
