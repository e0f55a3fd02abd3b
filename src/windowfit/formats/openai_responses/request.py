"""Parses and edits a Responses request."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from windowfit.formats.attachments import Attachment
from windowfit.formats.cache_breakpoints import BreakpointSyntax
from windowfit.formats.content import merge_text_runs
from windowfit.formats.json_fields import (
    Json,
    build_media,
    build_opaque,
    encode_compact,
    get_choice,
    get_integer,
    get_object,
    get_string,
    get_text,
    omit_fields,
    parse_blocks,
    parse_list,
    parse_media_field,
    parse_object,
    select_fields,
)
from windowfit.formats.media_blocks import Markers, replace_media_blocks
from windowfit.formats.openai_request import (
    ROLES,
    SYSTEM_ROLES,
    OpenAIRequest,
    parse_audio,
    parse_file,
    parse_schema,
    parse_tool,
    parse_tool_choice,
)
from windowfit.formats.parse_cache import MessageListParser
from windowfit.messages import (
    Media,
    Message,
    Opaque,
    Prompt,
    Reasoning,
    Tool,
    ToolCall,
    ToolResult,
    find_results_of_stored_calls,
)

_SYSTEM_ITEM_TYPES = ("compaction", "compaction_trigger", "additional_tools", "configuration_update", "mcp_list_tools")
_PINNED_ITEM_TYPES = (*_SYSTEM_ITEM_TYPES, "tool_search_output", "item_reference")
_SERVER_INPUT_KEYS = ("previous_response_id", "conversation", "prompt")
_COUNT_REQUEST_KEYS = (
    "model",
    "input",
    "instructions",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "truncation",
    "conversation",
    "previous_response_id",
)
_MIN_OUTPUT_TOKENS = 16
_TOOL_NAME = re.compile(r'"(?:name|namespace|server_label)":"([^"]+)"')
_OMITTED_SCREENSHOT_URL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAHAAAAAQAQAAAADmb8a8AAAAeklEQVR42mP8z4AMmBhI5zb8Y2B4d+A/sqwAAwMDw4+P"
    "PRUPj/NLfDySIfHhPxNzrb59q4j61b/irPPrGJj+Nf6t5PjiwMDAwPCTgYGFtcHn+HdWBgYGBgb2Bgamv/8ZDjS8gJrPwPSXmfFgwwtGfWaG/w+b"
    "GBgpcDMA6fUmmert0tcAAAAASUVORK5CYII="
)
"""A PNG of 112 by 16 pixels that shows the words "screenshot omitted"."""


class ResponsesRequest(OpenAIRequest):
    text_keys = frozenset({"content", "text", "arguments", "input", "output", "stdout", "stderr"})

    breakpoint_syntax = BreakpointSyntax(
        key="prompt_cache_breakpoint",
        default_value={"mode": "explicit"},
        roles=(*SYSTEM_ROLES, "user", "function_call_output"),
        text_type="input_text",
        other_block_types=("input_image", "input_file"),
    )

    def _list_raw_messages(self) -> Sequence[Json]:
        items = self.fields.get("input") or ()
        return [self.format.build_message("user", items)] if isinstance(items, str) else items

    def _parse_prompt(self, parse_messages: MessageListParser) -> Prompt:
        fields = self.fields
        match get_object(fields, "reasoning").get("context"):
            case "all_turns":
                messages = parse_messages(self.raw_messages, "input", _parse_item_with_kept_reasoning)
            case "current_turn":
                messages = parse_messages(self.raw_messages, "input", _parse_item_with_dropped_reasoning)
            case _:
                messages = parse_messages(self.raw_messages, "input", _parse_item)
        item_types = [_get_item_type(item) for item in self.raw_messages]
        server_inputs = [key for key in _SERVER_INPUT_KEYS if fields.get(key)]
        if "item_reference" in item_types:
            server_inputs.append("item_reference")
        pinned_indexes = [index for index, item_type in enumerate(item_types) if item_type in _PINNED_ITEM_TYPES]
        if server_inputs:
            pinned_indexes += find_results_of_stored_calls(messages)
        tool_choice, named_tools = parse_tool_choice(fields.get("tool_choice"))
        for index in pinned_indexes:
            if item_types[index] == "configuration_update":
                named_tools += tuple(_TOOL_NAME.findall(encode_compact(self.raw_messages[index].get("tools"))))
        instructions = get_string(fields, "instructions")
        return Prompt(
            self.api,
            messages,
            instructions=(instructions,) if instructions else (),
            tools=tuple(parse_list(fields.get("tools"), "tools", _parse_tool_definition)),
            tool_choice=tool_choice,
            referenced_tool_names=named_tools,
            can_call_in_parallel=fields.get("parallel_tool_calls") is not False,
            schema=parse_schema(fields.get("text_format") or get_object(fields, "text").get("format"), "text.format"),
            is_thinking_enabled=get_object(fields, "reasoning").get("effort") not in (None, "none"),
            output_limit=get_integer(fields, "max_output_tokens") or None,
            extra_parts=parse_object(fields, "prompt", _parse_variables)
            if isinstance(fields.get("prompt"), dict)
            else (),
            pinned_indexes=tuple(pinned_indexes),
            server_input_fields=tuple(server_inputs),
        )

    @property
    def min_output_tokens(self) -> int:
        return _MIN_OUTPUT_TOKENS

    def can_hide_calls(self) -> bool:
        """A client fetches a background response itself, and would then see the calls."""
        return super().can_hide_calls() and not self.fields.get("background")

    def can_defer_tools(self) -> bool:
        return any(
            tool.kind == "tool_search" and tool.source.get("execution") != "client" for tool in self.prompt.tools
        )

    def get_attachments(self, message_index: int) -> dict[int, Attachment]:
        # An item of another type is opaque, so its content has not been validated.
        is_message = _get_item_type(self.raw_messages[message_index]) == "message"
        return super().get_attachments(message_index) if is_message else {}

    def build_count_request(self, path: str) -> tuple[str, Json] | None:
        if not path.endswith("/responses"):
            return None
        return f"{path}/input_tokens", select_fields(self.fields, _COUNT_REQUEST_KEYS)

    def _replace_media(self, message: Json, markers: Markers) -> Json:
        key = "output" if "output" in message else "content"
        content = message[key]
        if isinstance(content, dict):  # The output of a computer call must be an image.
            screenshot = omit_fields(content, "file_id")
            return {**message, key: screenshot | {"image_url": _OMITTED_SCREENSHOT_URL}}
        return {**message, key: replace_media_blocks(content, markers, _parse_block, self.format.build_text_block)}

    def _write_output_limit(self, fields: Json, output_limit: int) -> None:
        fields["max_output_tokens"] = output_limit

    def _write_instructions(self, fields: Json, edit_content: Callable[[Any], Any]) -> None:
        starts_with_system_message = self.raw_messages and self.raw_messages[0].get("role") in SYSTEM_ROLES
        if starts_with_system_message and not self.prompt.instructions:
            super()._write_instructions(fields, edit_content)
        elif text := edit_content(self.fields.get("instructions")):
            fields["instructions"] = text


def _parse_tool_definition(entry: Json) -> Tool:
    """Parse a tool of this API, which unlike Chat Completions has namespaces and deferred loading."""
    tool = parse_tool(entry)
    tool.is_deferred = entry.get("defer_loading") is True
    tool.is_listed = True
    if tool.kind == "mcp":
        tool.description = get_string(entry, "server_description")
    elif tool.kind in ("shell", "image_generation"):  # These can have a skill's archive, and a mask.
        tool.block = build_opaque(entry)
    elif tool.kind == "namespace":
        # The model reads the description of the namespace in place of those of its deferred members.
        members = parse_list(entry.get("tools"), "tools", _parse_tool_definition)
        tool.members = tuple(member for member in members if not member.is_deferred)
    return tool


def _parse_variables(prompt: Json) -> tuple[str | Media | Opaque, ...]:
    values = get_object(prompt, "variables").values()
    return tuple(_parse_block(value) if isinstance(value, dict) else str(value) for value in values)


def _parse_item_with_kept_reasoning(item: Json) -> Message:
    return _parse_item(item, "kept")


def _parse_item_with_dropped_reasoning(item: Json) -> Message:
    return _parse_item(item, "dropped")


def _get_item_type(item: Json) -> str:
    if item_type := get_string(item, "type"):
        return item_type
    return "item_reference" if "id" in item and "role" not in item else "message"


def _parse_item(item: Json, retention: Literal["kept", "dropped"] | None = None) -> Message:
    item_type = _get_item_type(item)
    if item_type == "message":
        return Message(get_choice(item, "role", ROLES), tuple(parse_blocks(item, "content", _parse_block)))
    if item_type == "reasoning":
        texts = parse_list(item.get("content") or item.get("summary"), "summary", get_text)
        return Message("assistant", (Reasoning("\n".join(texts), get_string(item, "encrypted_content"), retention),))
    if item_type in _SYSTEM_ITEM_TYPES:
        return Message("system", (build_opaque(item),))
    if item_type == "item_reference":
        return Message("assistant", ())
    if item_type == "image_generation_call":
        image = build_media(get_string(item, "result"), "image")
        image.caption = get_string(item, "revised_prompt")
        return Message("assistant", (image,))
    return _parse_tool_item(item, item_type)


def _parse_tool_item(item: Json, item_type: str) -> Message:
    """Parse a tool call or result. All tools link the two in the same way, so unknown item types are paired too."""
    call_id = get_string(item, "call_id") or get_string(item, "approval_request_id")
    if item_type.endswith("_output") or item_type == "mcp_approval_response":
        content = tuple(_parse_tool_output(item, item_type))
        return Message("tool", (ToolResult(call_id or get_string(item, "id") or None, None, content),))
    if call_id or item_type == "mcp_approval_request":
        arguments = item.get("arguments", item.get("input"))
        if not isinstance(arguments, str):
            arguments = encode_compact(item)
        call_id = call_id or get_string(item, "id")
        is_stored = bool(item.get("id"))
        call = ToolCall(call_id, get_string(item, "name") or item_type, arguments, is_stored)
        if item_type == "mcp_call":  # An approved call, which has its result in the same item.
            return Message("assistant", (call, build_opaque(select_fields(item, ("type", "output", "error")))))
        return Message("assistant", (call,))
    return Message(ROLES.get(get_string(item, "role"), "assistant"), (build_opaque(item),))


def _parse_tool_output(item: Json, item_type: str) -> Sequence[str | Media | Opaque]:
    output = item.get("output")
    if item_type == "shell_call_output":
        return [get_string(result, stream) for result in output or () for stream in ("stdout", "stderr")]
    if isinstance(output, dict):
        return [_parse_block(output)]
    if output is None:
        return [build_opaque(item)]
    return merge_text_runs(parse_blocks(item, "output", _parse_block))


def _parse_block(block: Json) -> str | Media | Opaque:
    match get_string(block, "type"):
        case "input_text" | "output_text" | "text":
            return get_string(block, "text")
        case "input_image" | "computer_screenshot":
            return build_media(get_string(block, "image_url"), "image", get_string(block, "detail"))
        case "input_file":
            return parse_file(block)
        case "input_audio":
            return parse_media_field(block, "audio_url") or parse_object(block, "input_audio", parse_audio)
    return build_opaque(block)
