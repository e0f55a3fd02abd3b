"""Parses and edits a request to Ollama's `/api/chat`."""

from typing import Any

from windowfit.formats.edits import PARAGRAPH_SEPARATOR
from windowfit.formats.json_fields import (
    Json,
    build_media,
    build_type_error,
    encode_compact,
    get_choice,
    get_integer,
    get_object,
    get_string,
    omit_fields,
    parse_list,
    parse_object,
    select_fields,
)
from windowfit.formats.media_blocks import Markers
from windowfit.formats.openai_request import OpenAIRequest, parse_tool
from windowfit.formats.parse_cache import MessageListParser
from windowfit.formats.shared_fields import select_sampling_fields
from windowfit.messages import Media, Message, Part, Prompt, Reasoning, Role, Schema, ToolCall, ToolResult

_ROLES: dict[str, Role] = {"system": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
# Ollama reloads the model whenever one of these options differs from the previous request.
_RUNNER_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread")


class OllamaRequest(OpenAIRequest):
    """Tools and system messages have the form of Chat Completions. Content is a string, and has no breakpoints."""

    text_keys = frozenset({"content", "tool_calls", "function", "arguments"})
    object_keys = frozenset({"arguments"})

    def _parse_prompt(self, parse_messages: MessageListParser) -> Prompt:
        schema = self.fields.get("format")
        self._window = self._get_positive_option("num_ctx")
        return Prompt(
            self.api,
            parse_messages(self.raw_messages, "messages", _parse_message),
            tools=tuple(parse_list(self.fields.get("tools"), "tools", parse_tool)),
            schema=Schema(name="", description="", schema=schema) if isinstance(schema, dict) else None,
            is_thinking_enabled=bool(self.fields.get("think")),
            output_limit=self._get_positive_option("num_predict"),
        )

    def _get_positive_option(self, name: str) -> int | None:
        """Return an integer option, or None if it is missing or below 1, which sets no limit."""
        value = parse_object(self.fields, "options", lambda options: get_integer(options, name))
        return value if value and value > 0 else None

    @property
    def requested_window(self) -> int | None:
        return self._window

    @property
    def has_implicit_breakpoint(self) -> bool:
        return False

    def _list_breakpoints(self) -> list[Any]:
        return []

    def has_structured_output(self) -> bool:
        return bool(self.fields.get("format")) or super().has_structured_output()

    def get_inherited_fields(self) -> Json:
        fields = select_fields(self.fields, ("keep_alive",))
        if self.fields.get("think") is False:  # A model that can think does so by default.
            fields["think"] = False
        return fields | {"options": select_fields(get_object(self.fields, "options"), _RUNNER_OPTIONS)}

    def get_sampling_fields(self) -> Json:
        options = get_object(self.fields, "options")
        return {"options": select_fields(options, _RUNNER_OPTIONS) | select_sampling_fields(options)}

    def _write_output_limit(self, fields: Json, output_limit: int) -> None:
        fields["options"] = get_object(self.fields, "options") | {"num_predict": output_limit}

    def _replace_media(self, message: Json, markers: Markers) -> Json:
        images = message.get("images") or ()
        image_markers = [next(markers, None) for _ in images]
        kept_images = [image for image, marker in zip(images, image_markers, strict=True) if not marker]
        content = PARAGRAPH_SEPARATOR.join(filter(None, [message.get("content"), *image_markers]))
        edited = omit_fields(message, "images") | {"content": content}
        return edited | {"images": kept_images} if kept_images else edited


def _parse_message(message: Json) -> Message:
    role = get_choice({"role": get_string(message, "role").lower() or None}, "role", _ROLES)  # Ollama ignores its case.
    text = get_string(message, "content")
    images = _parse_images(message.get("images"))
    if role == "tool":
        call_id = get_string(message, "tool_call_id") or None
        return Message(role, (ToolResult(call_id, get_string(message, "tool_name") or None, (text, *images)),))
    parts: list[Part] = []
    if thinking := get_string(message, "thinking"):
        parts.append(Reasoning(thinking))
    tool_calls = parse_list(message.get("tool_calls"), "tool_calls", _parse_tool_call)
    if text or not tool_calls:
        parts.append(text)
    return Message(role, (*parts, *images, *tool_calls))


def _parse_images(images: object) -> list[Media]:
    if images is None:
        return []
    if not isinstance(images, list | tuple):
        raise build_type_error("images", images, "a list")
    return [build_media(image, "image") for image in images]


def _parse_tool_call(tool_call: Json) -> ToolCall:
    arguments = parse_object(tool_call, "function", lambda function: get_object(function, "arguments"))
    name = parse_object(tool_call, "function", lambda function: get_string(function, "name"))
    return ToolCall(get_string(tool_call, "id") or None, name, encode_compact(arguments))
