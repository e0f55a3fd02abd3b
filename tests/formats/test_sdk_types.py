"""Every item, block and tool type of the pinned SDKs has a counting rule, and fitted requests keep the SDKs' types.

After an upgrade of an SDK, a failure here names the new type or field. Decide how the provider renders it, make the
format count it, and list it below.
"""

import base64
import json
import random
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import pydantic
import pytest
from anthropic.types import beta as anthropic_types
from conversations import generate_prose
from formats.sdk_samples import find_placeholders, generate_samples, replace_at_path
from google.genai import types as gemini_types
from openai.types import chat as chat_types
from openai.types import responses as responses_types

from windowfit import Budget, count, fit

GPT = "gpt-6.2-sol"
CLAUDE = "claude-opus-5-6"
GEMINI = "gemini-3.8-flash"
QUESTION = {"role": "user", "content": "Why?"}
LONG_TEXT = generate_prose(700)
MIN_LONG_TEXT_TOKENS = 600


class TypeGroup(NamedTuple):
    annotation: object
    model: str
    build_fields: object
    """Maps a sample to the fields of a request."""
    known_types: str
    """The types that have a counting rule, separated by whitespace."""


GROUPS = {
    "chat messages": TypeGroup(
        chat_types.ChatCompletionMessageParam,
        GPT,
        lambda sample: {"messages": [QUESTION, sample]},
        "custom file function image_url input_audio refusal text",
    ),
    "chat tools": TypeGroup(
        chat_types.ChatCompletionToolUnionParam, GPT, lambda sample: {"messages": [QUESTION], "tools": [sample]}, ""
    ),
    "responses items": TypeGroup(
        responses_types.ResponseInputItemParam,
        GPT,
        lambda sample: {"input": [QUESTION, sample]},
        """additional_tools apply_patch_call apply_patch_call_output clock_call clock_call_output code_interpreter_call
        compaction compaction_trigger computer_call computer_call_output configuration_update current_time_reminder
        custom_tool_call custom_tool_call_output file_search_call function_call function_call_output
        image_generation_call input_audio input_file input_image input_text input_video_reference item_reference
        local_shell_call local_shell_call_output mcp_approval_request mcp_approval_response mcp_call mcp_list_tools
        message output_text program program_output reasoning reasoning_deadline reasoning_text refusal shell_call
        shell_call_output tool_search_call tool_search_output video_metadata_call video_metadata_call_output
        video_read_call video_read_call_output web_search_call""",
    ),
    "responses tools": TypeGroup(
        responses_types.ToolParam, GPT, lambda sample: {"input": [QUESTION], "tools": [sample]}, ""
    ),
    "anthropic blocks": TypeGroup(
        anthropic_types.BetaContentBlockParam,
        CLAUDE,
        lambda sample: {"max_tokens": 9, "messages": [QUESTION, {"role": "assistant", "content": [sample]}]},
        """advisor_tool_result bash_code_execution_tool_result browser_state code_execution_tool_result compaction
        container_upload document fallback image mcp_tool_listing mcp_tool_result mcp_tool_use redacted_thinking
        search_result server_tool_use text text_editor_code_execution_tool_result thinking tool_addition
        tool_reference tool_removal tool_result tool_search_tool_result tool_use web_fetch_tool_result
        web_search_result web_search_tool_result""",
    ),
    "anthropic tools": TypeGroup(
        anthropic_types.BetaToolUnionParam,
        CLAUDE,
        lambda sample: {"max_tokens": 9, "messages": [QUESTION], "tools": [sample]},
        "",
    ),
    "gemini parts": TypeGroup(
        None,
        GEMINI,
        lambda sample: {
            "contents": [{"role": "user", "parts": [{"text": "Why?"}]}, {"role": "model", "parts": [sample]}]
        },
        """audio_metadata audio_transcription code_execution_result document_metadata executable_code file_data
        function_call function_response image_metadata inline_data media_processing media_resolution part_metadata
        speech_metadata spreadsheet_metadata text thought thought_signature tool_call tool_response video_metadata""",
    ),
}
TOOL_GROUPS = [name for name in GROUPS if name.endswith("tools")]
CONTENT_GROUPS = [name for name in GROUPS if name not in TOOL_GROUPS]

IDENTIFIER_KEYS = {
    *("id", "name", "namespace", "toolset_name", "server_label", "server_name", "filename", "display_name", "model"),
    *("type", "size", "mime_type", "url", "file_url", "file_uri", "start_offset", "end_offset", "visible_cells"),
}
"""Short values that select or label content. A key that ends in `_id` is one too."""
UNRENDERED_KEYS = {"annotations", "citations", "logprobs", "acknowledged_safety_checks", "partial_args"}
"""Parts of a reply that a client may send back, and that the model does not read."""
UNRENDERED_FIELDS = {("image_generation_call", "error"), ("reasoning", "summary"), ("reasoning", "content")}
ENCRYPTED_KEYS = {"signature", "thought_signature", "encrypted_content", "encrypted_index", "encrypted_stdout"}
BINARY_KEYS = {"image_url", "audio_url", "file_data", "data", "result"}


@cache
def list_samples(group_name):
    if annotation := GROUPS[group_name].annotation:
        return generate_samples(annotation)
    # Gemini has no union of part types: a part has one of these fields.
    fields = gemini_types.PartDict.__annotations__
    return [{key: sample} for key, annotation in fields.items() for sample in generate_samples(annotation)]


def count_sample(group_name, sample):
    group = GROUPS[group_name]
    return count({"model": group.model, **group.build_fields(sample)})


def list_types(sample):
    """Return the type of `sample` and of each block in its content."""
    blocks = [sample]
    for key in ("content", "output", "tool_calls"):
        blocks += sample[key] if isinstance(sample.get(key), list) else ()
    return [block["type"] for block in blocks if "type" in block]


def iterate_string_fields(group_name):
    """Yield (sample, path, keys of the path, type of its object) once for each string field of each type."""
    seen = set()
    for sample in list_samples(group_name):
        for path, owner_type in find_placeholders(sample):
            keys = tuple(key for key in path if isinstance(key, str))
            identity = sample.get("type", sample.get("role")), owner_type, keys
            if identity not in seen:
                seen.add(identity)
                yield sample, path, keys, owner_type


def is_binary_field(keys, owner_type):
    if keys[-1] == "data":
        return owner_type not in ("text", "redacted_thinking")
    if keys[-1] == "result":
        return owner_type == "image_generation_call"
    return keys[-1] in BINARY_KEYS or keys[-2:] == ("image_url", "url")


def is_rendered_text(sample, keys, owner_type):
    is_identifier = keys[-1] in IDENTIFIER_KEYS or keys[-1].endswith("_id")
    is_unrendered = not UNRENDERED_KEYS.isdisjoint(keys) or (sample.get("type"), keys[0]) in UNRENDERED_FIELDS
    is_encrypted = keys[-1] in ENCRYPTED_KEYS or owner_type == "redacted_thinking"
    return not (is_identifier or is_unrendered or is_encrypted or is_binary_field(keys, owner_type))


@pytest.mark.parametrize("group_name", CONTENT_GROUPS)
def test_each_content_type_has_a_counting_rule(group_name):
    samples = list_samples(group_name)
    get_names = list_types if GROUPS[group_name].annotation else list
    assert {name for sample in samples for name in get_names(sample)} == set(GROUPS[group_name].known_types.split())
    assert all(count_sample(group_name, sample).upper > 0 for sample in samples)


@pytest.mark.parametrize("group_name", TOOL_GROUPS)
def test_each_tool_type_has_a_counting_rule(group_name):
    def has_rule(sample):
        return not any("no counting rule" in note for note in count_sample(group_name, sample).notes)

    assert {sample["type"] for sample in list_samples(group_name) if not has_rule(sample)} == set()
    assert not has_rule({"type": "future_tool_20990101", "name": "future"})


@pytest.mark.parametrize("group_name", GROUPS)
def test_each_text_field_is_counted(group_name):
    uncounted_fields = []
    fields = [field for field in iterate_string_fields(group_name) if is_rendered_text(field[0], *field[2:])]
    for sample, path, keys, _ in fields:
        long_size = count_sample(group_name, replace_at_path(sample, path, LONG_TEXT))
        if long_size.tokens - count_sample(group_name, sample).tokens < MIN_LONG_TEXT_TOKENS:
            uncounted_fields.append((sample.get("type"), *keys))
    assert fields
    assert uncounted_fields == []


@pytest.mark.parametrize("group_name", CONTENT_GROUPS)
def test_no_binary_field_is_counted_as_text(group_name):
    payload = base64.b64encode(random.Random(0).randbytes(150_000)).decode()
    text_tokens = count(payload, model=GROUPS[group_name].model).tokens
    miscounted_fields = []
    fields = [field for field in iterate_string_fields(group_name) if is_binary_field(*field[2:])]
    for sample, path, keys, _ in fields:
        data = payload
        if keys[-1].endswith("url"):
            data = f"data:{'audio/wav' if keys[-1] == 'audio_url' else 'image/png'};base64,{payload}"
        if count_sample(group_name, replace_at_path(sample, path, data)).tokens > text_tokens / 2:
            miscounted_fields.append((sample.get("type"), *keys))
    assert fields
    assert miscounted_fields == []


def test_each_gemini_tool_is_counted():
    for key, annotation in gemini_types.ToolDict.__annotations__.items():
        for sample in generate_samples(annotation)[:1]:
            request = {"model": GEMINI, "contents": "Why?", "config": {"tools": [{key: sample}]}}
            assert count(request).sections["tools"] > 0, key


def consume_iterators(value):
    """Return `value` with lists in place of iterators. Pydantic validates an `Iterable` field only as it is read."""
    if isinstance(value, dict):
        return {key: consume_iterators(item) for key, item in value.items()}
    return [consume_iterators(item) for item in value] if isinstance(value, list | Iterator) else value


def build_agent_request(api):
    """Return a request of 30 questions, each with a tool call, and 12 tools."""
    schema = {"type": "object", "properties": {"berth": {"type": "integer"}}}
    definitions = [{"name": f"read_{index}", "description": generate_prose(60, index)} for index in range(12)]
    instructions = generate_prose(1200)
    messages = []
    for index in range(30):
        call_id, question, output = f"call_{index}", generate_prose(30, index), generate_prose(300, index)
        if api == "openai-chat":
            call = {"id": call_id, "type": "function", "function": {"name": "read_0", "arguments": "{}"}}
            step = [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": call_id, "content": output},
            ]
        elif api == "openai-responses":
            call = {"type": "function_call", "call_id": call_id, "name": "read_0", "arguments": "{}"}
            step = [call, {"type": "function_call_output", "call_id": call_id, "output": output}]
        elif api == "anthropic":
            call = {"type": "tool_use", "id": call_id, "name": "read_0", "input": {}}
            result = {"type": "tool_result", "tool_use_id": call_id, "content": output}
            step = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        else:
            result = {"function_response": {"name": "read_0", "response": {"output": output}}}
            step = [
                {"role": "model", "parts": [{"function_call": {"name": "read_0", "args": {}}}]},
                {"role": "user", "parts": [result]},
            ]
        is_gemini = api == "gemini"
        messages += [
            {"role": "user", **({"parts": [{"text": question}]} if is_gemini else {"content": question})},
            *step,
        ]
    system = {"role": "system", "content": instructions}
    if api == "openai-chat":
        tools = [{"type": "function", "function": definition | {"parameters": schema}} for definition in definitions]
        return {"model": GPT, "messages": [system, *messages], "tools": tools}
    if api == "openai-responses":
        tools = [
            {"type": "function", "parameters": schema, "strict": False, **definition} for definition in definitions
        ]
        return {"model": GPT, "input": [system, *messages], "tools": tools}
    if api == "anthropic":
        tools = [definition | {"input_schema": schema} for definition in definitions]
        fields = {"system": instructions, "messages": messages, "tools": tools, "cache_control": {"type": "ephemeral"}}
        return {"model": CLAUDE, "max_tokens": 500, **fields}
    config = {"system_instruction": instructions, "tools": [{"function_declarations": definitions}]}
    return {"model": GEMINI, "contents": messages, "config": config}


REQUEST_TYPES = {
    "openai-chat": chat_types.completion_create_params.CompletionCreateParamsNonStreaming,
    "openai-responses": responses_types.response_create_params.ResponseCreateParamsNonStreaming,
    "anthropic": anthropic_types.message_create_params.MessageCreateParamsNonStreaming,
}


@pytest.mark.parametrize("api", [*REQUEST_TYPES, "gemini"])
def test_a_fitted_request_validates_against_the_types_of_its_sdk(api):
    budget = Budget(max_input=6000, output=300, sections={"tools": {"max": 900}})
    fitted = fit(build_agent_request(api), budget, documents=["Berth 4 is free."], examples=[("Berth 1?", "Taken.")])
    assert {"history", "tools"} <= {cut.section for cut in fitted.report.cuts}
    request = json.loads(json.dumps(fitted.request))
    if api == "gemini":  # These models forbid unknown fields.
        gemini_types.GenerateContentConfig.model_validate(request["config"])
        assert all(gemini_types.Content.model_validate(content).parts for content in request["contents"])
        return
    adapter = pydantic.TypeAdapter(REQUEST_TYPES[api])
    # Validation drops a key that the type lacks.
    assert consume_iterators(adapter.validate_python(request)) == request
