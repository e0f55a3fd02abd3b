"""The request parsing and editing that Chat Completions and Responses share."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from windowfit.formats.attachments import Attachment
from windowfit.formats.base import ParsedRequest
from windowfit.formats.cache_breakpoints import BreakpointSyntax, CachePlan, has_long_ttl
from windowfit.formats.content import update_tool_definition
from windowfit.formats.json_fields import Json, build_media, build_type_error, get_object, get_string, parse_list
from windowfit.formats.sdk_objects import build_class_schema
from windowfit.messages import Media, Role, Schema, Tool
from windowfit.model_names import is_gpt_with_breakpoints, is_openai_hosted
from windowfit.prices import BillingTerms

ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system"}
SYSTEM_ROLES = ("system", "developer")
_TOOL_CHOICES: dict[str | None, Literal["auto", "none", "required"]] = {
    "none": "none",
    "required": "required",
    "any": "required",
}


class OpenAIRequest(ParsedRequest):
    breakpoint_syntax: ClassVar[BreakpointSyntax]
    """The syntax of OpenAI's own breakpoints."""

    @property
    def has_implicit_breakpoint(self) -> bool:
        return is_gpt_with_breakpoints(self.model) and self._get_cache_options().get("mode") != "explicit"

    def get_billing_terms(self) -> BillingTerms:
        service_tier = self.fields.get("service_tier")
        breakpoints = self._list_breakpoints()
        return BillingTerms(
            service_tiers=(service_tier.lower(),) if isinstance(service_tier, str) else (),
            can_write_cache=bool(breakpoints) or self._get_cache_options().get("mode") != "explicit",
            has_long_cache_ttl=has_long_ttl([*breakpoints, self._get_cache_options()]),
            has_audio_output=bool(self.fields.get("audio")),
        )

    def add_cache_breakpoints(self, fields: Json, plan: CachePlan) -> Json:
        messages = fields.get(self.format.messages_key)
        if not self._needs_breakpoints() or not isinstance(messages, list) or self._list_breakpoints():
            return fields
        if not all(isinstance(message, dict) for message in messages):  # Unedited SDK objects
            return fields
        instruction_count = next((i for i, entry in enumerate(messages) if entry.get("role") not in SYSTEM_ROLES), 0)
        ends = [instruction_count, *plan.message_counts] if plan.includes_instructions else plan.message_counts
        return fields | {self.format.messages_key: self._get_breakpoint_syntax().mark_prefixes(messages, ends)}

    def _needs_breakpoints(self) -> bool:
        """Return whether the model caches only at breakpoints, and the request does not turn caching off."""
        return self.has_implicit_breakpoint

    def _get_breakpoint_syntax(self) -> BreakpointSyntax:
        return self.breakpoint_syntax

    def _get_cache_options(self) -> Json:
        options = self.fields.get("prompt_cache_options")
        return options if isinstance(options, dict) else {}

    def _list_breakpoints(self) -> list[Any]:
        if is_openai_hosted(self.model) and not is_gpt_with_breakpoints(self.model):
            return []  # Older GPT models have no breakpoints, which spares a pass over the messages.
        syntax = self._get_breakpoint_syntax()
        header_breakpoints = syntax.find_breakpoints([self.fields, *(tool.source for tool in self.prompt.tools)])
        return header_breakpoints + syntax.find_message_breakpoints(self.raw_messages)

    def _mark_cache_prefix(self, messages: list[Json], end: int) -> None:
        if not self._list_breakpoints():
            return
        syntax = self._get_breakpoint_syntax()
        automatic_breakpoint = (
            dict(syntax.default_value) if self.has_implicit_breakpoint else self.fields.get(syntax.key)
        )
        syntax.copy_breakpoint(messages, end, [tool.source for tool in self.prompt.tools], automatic_breakpoint)

    @property
    def _tools_key(self) -> str:
        return "functions" if self.fields.get("functions") and not self.fields.get("tools") else "tools"

    def _parse_attachment(self, block: Json) -> Attachment | None:
        if block.get("type") not in ("file", "input_file"):
            return None
        file = get_object(block, "file") if block["type"] == "file" else block
        return Attachment(get_string(file, "filename"), parse_file(file))

    def _write_tools(self, fields: Json, tools: Mapping[int, Tool]) -> None:
        fields[self._tools_key] = [_encode_tool(tool) for tool in tools.values()]

    def _accepts_added_function(self) -> bool:
        """The deprecated `functions` excludes `tools`, and `allowed_tools` excludes every unlisted tool."""
        return self._tools_key == "tools" and not isinstance(self.fields.get("tool_choice"), dict)

    def _write_instructions(self, fields: Json, edit_content: Callable[[Any], Any]) -> None:
        messages = list(fields[self.format.messages_key])
        if messages and messages[0].get("role") in SYSTEM_ROLES and "content" in messages[0]:
            messages[0] = {**messages[0], "content": edit_content(messages[0]["content"])}
        elif text := edit_content(None):
            messages.insert(0, self.format.build_message("system", text))
        fields[self.format.messages_key] = messages


def _encode_tool(tool: Tool) -> Json:
    entry = dict(tool.source)
    if tool.kind in entry:
        return entry | {tool.kind: update_tool_definition(entry[tool.kind], tool, "parameters")}
    return update_tool_definition(entry, tool, "parameters")


def remove_function(fields: Json, name: str) -> Json:
    """Return a copy of `fields` whose `tools` lack the function `name`."""
    return fields | {"tools": [entry for entry in fields["tools"] if parse_tool(entry).name != name]}


def parse_tool(entry: Json) -> Tool:
    """Parse a tool. Chat Completions nests the definition under its type; Responses and legacy `functions` do not."""
    kind = get_string(entry, "type") or "function"
    definition = get_object(entry, kind) or entry
    return Tool(
        name=get_string(definition, "name") or get_string(definition, "server_label") or kind,
        description=get_string(definition, "description"),
        parameters=get_object(definition, "parameters") or None,
        source=entry,
        kind=kind,
    )


def parse_tool_choice(tool_choice: object) -> tuple[Literal["auto", "none", "required", "named"], tuple[str, ...]]:
    """Return the mode of `tool_choice`, and the names of the tools that it refers to."""
    if tool_choice is None or isinstance(tool_choice, str):
        return _TOOL_CHOICES.get(tool_choice, "auto"), ()
    if not isinstance(tool_choice, dict):
        raise build_type_error("tool_choice", tool_choice, "a string or an object")
    if tool_choice.get("type") == "allowed_tools":
        allowed_tools = get_object(tool_choice, "allowed_tools") or tool_choice
        tools = parse_list(allowed_tools.get("tools"), "tool_choice.tools", parse_tool)
        mode, _ = parse_tool_choice(allowed_tools.get("mode"))
        return mode, tuple(tool.name for tool in tools)
    return "named", (parse_tool(tool_choice).name,)


def parse_schema(response_format: object, path: str) -> Schema | None:
    """Return the schema in `response_format`, which is an object or a class, or None if it has none."""
    if response_format is None:
        return None
    if not isinstance(response_format, dict):
        return build_class_schema(response_format, path)
    definition = get_object(response_format, "json_schema") or response_format
    schema = get_object(definition, "schema")
    return Schema(get_string(definition, "name"), get_string(definition, "description"), schema) if schema else None


def parse_file(file: Json) -> Media:
    name = get_string(file, "filename") or get_string(file, "file_url")
    mime_type = "application/pdf" if name.lower().endswith(".pdf") else ""
    return build_media(get_string(file, "file_data"), mime_type, get_string(file, "detail"))


def parse_audio(audio: Json) -> Media:
    return build_media(get_string(audio, "data"), f"audio/{get_string(audio, 'format')}")
