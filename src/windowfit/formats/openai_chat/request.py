"""Parses and edits a Chat Completions request."""

from collections.abc import Sequence

from windowfit import catalog
from windowfit.formats.cache_breakpoints import BreakpointSyntax
from windowfit.formats.content import merge_text_runs
from windowfit.formats.edits import Edits
from windowfit.formats.json_fields import (
    Json,
    build_media,
    build_opaque,
    encode_compact,
    get_choice,
    get_integer,
    get_object,
    get_string,
    parse_blocks,
    parse_list,
    parse_object,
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
from windowfit.messages import Media, Message, Opaque, Part, Prompt, Reasoning, Role, ToolCall, ToolResult
from windowfit.model_names import is_claude, is_gpt_with_breakpoints, is_openai_hosted

_CHAT_ROLES: dict[str, Role] = {**ROLES, "tool": "tool", "function": "tool"}
_OUTPUT_LIMIT_KEYS = ("max_completion_tokens", "max_tokens", "n_predict")
# Gateways pass this field on to Claude, Gemini and Qwen.
_GATEWAY_BREAKPOINTS = BreakpointSyntax(
    key="cache_control", default_value={"type": "ephemeral"}, roles=(*SYSTEM_ROLES, "user", "assistant", "tool")
)
_UNCOMMON_ASSISTANT_KEYS = frozenset(
    {"reasoning", "reasoning_content", "reasoning_details", "function_call", "refusal", "audio"}
)


class ChatRequest(OpenAIRequest):
    text_keys = frozenset(
        {"content", "text", "tool_calls", "function", "function_call", "custom", "arguments", "input"}
    )

    breakpoint_syntax = BreakpointSyntax(
        key="prompt_cache_breakpoint",
        default_value={"mode": "explicit"},
        roles=(*SYSTEM_ROLES, "user", "tool"),
        other_block_types=("image_url", "input_audio", "file"),
    )

    def _parse_prompt(self, parse_messages: MessageListParser) -> Prompt:
        fields = self.fields
        tool_choice, named_tools = parse_tool_choice(fields.get("tool_choice") or fields.get("function_call"))
        limits = [limit for key in _OUTPUT_LIMIT_KEYS if (limit := get_integer(fields, key)) is not None]
        return Prompt(
            self.api,
            parse_messages(self.raw_messages, "messages", _parse_message),
            tools=tuple(parse_list(fields.get(self._tools_key), self._tools_key, parse_tool)),
            tool_choice=tool_choice,
            referenced_tool_names=named_tools,
            can_call_in_parallel=fields.get("parallel_tool_calls") is not False,
            schema=parse_schema(fields.get("response_format"), "response_format"),
            is_thinking_enabled=fields.get("reasoning_effort") not in (None, "none") or bool(fields.get("reasoning")),
            # Servers differ in which field they read, and some treat -1 or 0 as no limit.
            output_limit=max(limits) if limits and min(limits) > 0 else None,
            extra_parts=tuple(parse_object(fields, "prediction", _parse_prediction)),
            choice_count=get_integer(fields, "n") or 1,
        )

    def _replace_media(self, message: Json, markers: Markers) -> Json:
        content = replace_media_blocks(message["content"], markers, _parse_block, self.format.build_text_block)
        return {**message, "content": content}

    def uses_prompt_cache(self) -> bool:
        return not is_claude(self.model) or bool(self._list_breakpoints())

    def apply_edits(self, edits: Edits) -> Json:
        fields = super().apply_edits(edits)
        if edits.model and _rejects_max_tokens(edits.model):
            return self.format.replace_rejected_field(fields, "max_tokens")
        return fields

    def _needs_breakpoints(self) -> bool:
        return is_claude(self.model) or super()._needs_breakpoints()

    def _get_breakpoint_syntax(self) -> BreakpointSyntax:
        is_gpt = is_gpt_with_breakpoints(self.model) or "prompt_cache_options" in self.fields
        return self.breakpoint_syntax if is_gpt else _GATEWAY_BREAKPOINTS

    def _write_output_limit(self, fields: Json, output_limit: int) -> None:
        keys = [key for key in _OUTPUT_LIMIT_KEYS if self.fields.get(key) is not None]
        if not keys:
            # OpenAI's reasoning models reject `max_tokens`, and many other servers ignore `max_completion_tokens`.
            keys.append("max_completion_tokens" if is_openai_hosted(self.model) else "max_tokens")
        for key in keys:
            # Beside a field that sets no limit, another field's lower limit remains.
            is_kept = self.prompt.output_limit is None and 0 < (self.fields.get(key) or 0) < output_limit
            if not is_kept:
                fields[key] = output_limit


def _rejects_max_tokens(model: str) -> bool:
    """Return whether `model` is one of OpenAI's reasoning models. One that the catalogue lacks is newer, so it is."""
    catalog_entry = catalog.lookup(model)
    return is_openai_hosted(model) and (catalog_entry is None or catalog_entry.reasons)


def _parse_prediction(prediction: Json) -> Sequence[str | Media | Opaque]:
    return parse_blocks(prediction, "content", _parse_block)


def _parse_message(message: Json) -> Message:
    # Fast path: almost every message of a long conversation has `role`, `content` and at most one other key.
    try:
        role = message["role"]
        content = message["content"]
        key_count = len(message)
        if type(content) is str:
            if role == "user" or role == "assistant":
                if key_count == 2:
                    return Message(role, (content,))
                if key_count == 3 and type(name := message.get("name")) is str:
                    return Message(role, (content,), name)
            elif role == "tool" and key_count == 3 and type(call_id := message["tool_call_id"]) is str:
                return Message(role, (ToolResult(call_id or None, None, (content,)),))
        if role == "assistant" and key_count == 3 and (content is None or type(content) is str):
            tool_calls = parse_list(message["tool_calls"], "tool_calls", _parse_tool_call)
            return Message(role, tuple(tool_calls) if content is None else (content, *tool_calls))
    except KeyError:
        pass
    return _parse_general_message(message)


def _parse_general_message(message: Json) -> Message:
    role = get_choice(message, "role", _CHAT_ROLES)
    name = get_string(message, "name") or None
    if role == "tool":
        call_id = get_string(message, "tool_call_id") or None
        content = merge_text_runs(parse_blocks(message, "content", _parse_block))
        return Message(role, (ToolResult(call_id, name, content),))
    parts: list[Part] = [*parse_blocks(message, "content", _parse_block)]
    if role == "assistant":
        parts += parse_list(message.get("tool_calls"), "tool_calls", _parse_tool_call)
        if not _UNCOMMON_ASSISTANT_KEYS.isdisjoint(message):
            parts = [*_parse_reasoning(message), *parts, *_parse_trailing_parts(message)]
    return Message(role, tuple(parts), name)


def _parse_reasoning(message: Json) -> list[Reasoning]:
    text = get_string(message, "reasoning_content") or get_string(message, "reasoning")
    if details := parse_list(message.get("reasoning_details"), "reasoning_details", _parse_reasoning_detail):
        return details
    return [Reasoning(text)] if text else []


def _parse_reasoning_detail(detail: Json) -> Reasoning:
    return Reasoning(
        text=get_string(detail, "text") or get_string(detail, "summary"),
        encrypted_content=get_string(detail, "signature") or get_string(detail, "data"),
    )


def _parse_trailing_parts(message: Json) -> list[Part]:
    parts: list[Part] = []
    if refusal := get_string(message, "refusal"):
        parts.append(Opaque("refusal", refusal))
    if get_object(message, "function_call"):
        parts.append(parse_object(message, "function_call", _parse_tool_call))
    if get_object(message, "audio"):
        parts.append(Media("audio", None))
    return parts


def _parse_tool_call(tool_call: Json) -> ToolCall:
    function = tool_call.get("function")
    if type(function) is dict:  # Fast path
        call_id = tool_call.get("id")
        name = function.get("name")
        arguments = function.get("arguments")
        if type(call_id) is type(name) is type(arguments) is str:
            return ToolCall(call_id or None, name, arguments)
    function = get_object(tool_call, "function") or get_object(tool_call, "custom") or tool_call
    arguments = function.get("arguments") or function.get("input") or ""
    return ToolCall(
        get_string(tool_call, "id") or None,
        get_string(function, "name"),
        arguments if isinstance(arguments, str) else encode_compact(arguments),
    )


def _parse_block(block: Json) -> str | Media | Opaque:
    match get_string(block, "type"):
        case "text":
            return get_string(block, "text")
        case "image_url" | "video_url" | "audio_url" as kind:
            source = {"url": block[kind]} if isinstance(block.get(kind), str) else get_object(block, kind)
            return build_media(get_string(source, "url"), kind.removesuffix("_url"), get_string(source, "detail"))
        case "input_audio":
            return parse_object(block, "input_audio", parse_audio)
        case "file":
            return parse_object(block, "file", parse_file)
    return build_opaque(block)
