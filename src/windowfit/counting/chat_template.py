"""Renders a prompt with a model's Jinja chat template, as `transformers` does.

A template is untrusted code, so it runs in a sandbox.
"""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from windowfit.messages import Opaque, Part, Prompt, Reasoning, Tool, ToolCall, ToolResult

if TYPE_CHECKING:
    from jinja2 import Environment

# Templates that print the date get this one, so that a count does not depend on the clock. It has the longest names of
# a weekday and a month.
_FIXED_DATETIME = datetime(2026, 9, 30, 12, 30, 30)


class ChatTemplate:
    """A compiled chat template. Like inference servers, it detects the expected message shape by rendering probes.

    Raise `jinja2.TemplateSyntaxError` if `source` does not compile.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._template = _get_environment().from_string(source, globals=dict(special_tokens))

        question = {"role": "user", "content": "probe_text"}
        rendered = self._render_messages([question])
        self._has_typed_content = rendered is not None and "probe_text" not in rendered

        # A template that expects arguments as JSON text fails on a mapping, or prints its Python representation.
        call_id = _create_call_id(0)
        call = {"role": "assistant", "content": "", "tool_calls": [_build_tool_call(call_id, "f", {"probe_key": 1})]}
        result = {"role": "tool", "content": "1", "tool_call_id": call_id, "name": "f"}
        rendered = self._render_messages([question, call, result])
        self._has_parsed_arguments = rendered is not None and "'probe_key'" not in rendered

    def render_prompt(self, prompt: Prompt) -> str | None:
        """Return the text that the model reads, without attachments, or None if the template rejects `prompt`."""
        messages = _build_messages(prompt, _parse_arguments if self._has_parsed_arguments else str)
        if self._has_typed_content:
            messages = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in messages]
        tools = [_build_tool_definition(tool) for tool in prompt.tools if not tool.is_deferred]
        options = {"enable_thinking": True} if prompt.is_thinking_enabled else {}
        return self._render_messages(messages, tools or None, **options)

    def _render_messages(self, messages: list[Any], tools: object = None, **options: bool) -> str | None:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=True, **options
            )
        except Exception:  # A template rejects input with `raise_exception`, or fails on an unexpected shape.
            return None


@functools.cache
def _get_environment() -> Environment:
    from jinja2 import TemplateError
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationExtension(Extension):
        """Accepts `{% generation %}`, which marks assistant text for training and does not affect the output."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: str) -> None:
        raise TemplateError(message)

    def encode_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationExtension, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = encode_json
    environment.globals.update(raise_exception=raise_exception, strftime_now=_FIXED_DATETIME.strftime)
    return environment


class _TemplateTurn(NamedTuple):
    role: str
    name: str | None
    parts: list[Part]


def _group_turns(prompt: Prompt) -> list[_TemplateTurn]:
    """Return the turns of `prompt`. The Responses API splits a reply into items, which a template takes as one turn."""
    turns: list[_TemplateTurn] = []
    for message in prompt.messages:
        if prompt.api == "openai-responses" and turns and message.role == turns[-1].role == "assistant":
            turns[-1].parts.extend(message.parts)
        else:
            turns.append(_TemplateTurn(message.role, message.name, list(message.parts)))
    return turns


def _build_messages(prompt: Prompt, convert_arguments: Callable[[str], object]) -> list[dict[str, Any]]:
    """Return `prompt` as Chat Completions messages. An inference server converts every wire format to these."""
    messages: list[dict[str, Any]] = []
    if prompt.instructions:
        messages.append({"role": "system", "content": "\n".join(prompt.instructions)})
    tool_names_by_call_id: dict[str | None, str] = {}
    for role, name, parts in _group_turns(prompt):
        results = [part for part in parts if isinstance(part, ToolResult)]
        for index, result in enumerate(results):
            messages.append(
                {
                    "role": "tool",
                    "content": _join_texts(result.content),
                    "tool_call_id": result.call_id or _create_call_id(index),
                    "name": result.name or tool_names_by_call_id.get(result.call_id, ""),
                }
            )
        text = _join_texts(parts)
        if results and not text:
            continue
        message: dict[str, Any] = {"role": "user" if results else role, "content": text}
        if name:
            message["name"] = name
        calls = [part for part in parts if isinstance(part, ToolCall)]
        if calls:
            tool_names_by_call_id.update((call.id, call.name) for call in calls)
            message["tool_calls"] = [
                _build_tool_call(call.id or _create_call_id(index), call.name, convert_arguments(call.arguments))
                for index, call in enumerate(calls)
            ]
        if reasoning := "\n".join(part.text for part in parts if isinstance(part, Reasoning)):
            # Templates read one of these two keys. gpt-oss rejects `thinking` together with both text and calls.
            message["reasoning_content"] = reasoning
            if not (text and calls):
                message["thinking"] = reasoning
        messages.append(message)
    return messages


def _join_texts(parts: Iterable[Part]) -> str:
    return "\n".join([part if isinstance(part, str) else part.text for part in parts if isinstance(part, str | Opaque)])


def _create_call_id(index: int) -> str:
    """Return an id for a call that has none, as in Gemini. Mistral's templates require nine letters and digits."""
    return f"call{index:05}"


def _build_tool_call(call_id: str, name: str, arguments: object) -> dict[str, object]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _parse_arguments(arguments: str) -> object:
    """Return the value of the JSON text `arguments`, or the text itself if it is not JSON."""
    try:
        return json.loads(arguments or "{}")
    except ValueError, RecursionError:
        return arguments


def _build_tool_definition(tool: Tool) -> Mapping[str, Any]:
    if "function" in tool.source:
        return tool.source
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters or {}}
    return {"type": "function", "function": function}
