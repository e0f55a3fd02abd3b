"""Parses and edits a Converse request: the HTTP body, or the arguments of boto3's `converse`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from windowfit.formats import claude
from windowfit.formats.attachments import Attachment
from windowfit.formats.base import ParsedRequest
from windowfit.formats.bedrock_converse import blocks
from windowfit.formats.cache_breakpoints import MAX_BREAKPOINTS, CachePlan, has_long_ttl
from windowfit.formats.json_fields import (
    Json,
    MalformedField,
    get_integer,
    get_object,
    get_string,
    parse_json_object,
    parse_list,
    parse_object,
    select_fields,
)
from windowfit.formats.media_blocks import Markers
from windowfit.formats.parse_cache import MessageListParser
from windowfit.messages import Message, Opaque, Prompt, Schema, Tool
from windowfit.model_names import is_claude
from windowfit.prices import BillingTerms

_MODEL_FIELDS_KEY = "additionalModelRequestFields"
_THINKING_KEYS = ("thinking", "reasoning_config", "reasoningConfig")
_TOOL_CHOICES: dict[str, Literal["required", "named"]] = {"any": "required", "tool": "named"}
_TOOL_CHANGE_TYPES = ("toolAddition", "toolRemoval")
_CACHEABLE_BLOCK_TYPES = frozenset({"text", "image", "toolUse", "toolResult"})
_COUNT_REQUEST_KEYS = ("messages", "system", "toolConfig", _MODEL_FIELDS_KEY)
_INHERITED_KEYS = ("guardrailConfig", "requestMetadata", "projectIdentifier", "performanceConfig", "serviceTier")


class ConverseRequest(ParsedRequest):
    object_keys = frozenset({"input", "json"})
    text_keys = object_keys | {
        "content",
        "text",
        "toolUse",
        "toolResult",
        "searchResult",
        "guardContent",
        "citationsContent",
    }

    def _parse_prompt(self, parse_messages: MessageListParser) -> Prompt:
        fields = self.fields
        messages = parse_messages(self.raw_messages, "messages", blocks.parse_message)
        tool_config = get_object(fields, "toolConfig")
        tool_choice = parse_object(fields, "toolConfig", lambda config: get_object(config, "toolChoice"))
        tools = tuple(filter(None, parse_list(tool_config.get("tools"), "toolConfig.tools", _parse_tool)))
        system_groups = parse_list(fields.get("system"), "system", blocks.parse_content_block)
        system_parts = [part for group in system_groups for part in group]
        model_fields = get_object(fields, _MODEL_FIELDS_KEY)
        self._thinking_key = next((key for key in _THINKING_KEYS if isinstance(model_fields.get(key), dict)), "")
        thinking = model_fields[self._thinking_key] if self._thinking_key else {}
        thinking_budget = get_integer(thinking, "budget_tokens")

        pinned_indexes = _find_tool_changes(messages)
        named_tools = [tool.name for tool in tools if pinned_indexes]  # A change must refer to a defined tool.
        if forced_name := get_string(get_object(tool_choice, "tool"), "name"):
            named_tools.append(forced_name)
        if thinking_budget and (thinking_index := claude.find_required_thinking(messages)) is not None:
            pinned_indexes.append(thinking_index)
        return Prompt(
            self.api,
            messages,
            instructions=tuple(part for part in system_parts if isinstance(part, str) and part),
            tools=tools,
            tool_choice=_TOOL_CHOICES.get(next(iter(tool_choice), ""), "auto"),
            referenced_tool_names=tuple(named_tools),
            schema=parse_object(fields, "outputConfig", _parse_schema),
            is_thinking_enabled=thinking.get("type") not in (None, "disabled"),
            thinking_budget=thinking_budget,
            is_citing_enabled=any(message.has_citable_source for message in messages),
            output_limit=parse_object(fields, "inferenceConfig", lambda config: get_integer(config, "maxTokens")),
            pinned_indexes=tuple(pinned_indexes),
            server_input_fields=("promptVariables",) if fields.get("promptVariables") else (),
            extra_parts=tuple(part for part in system_parts if not isinstance(part, str)),
        )

    @property
    def min_output_tokens(self) -> int:
        return claude.MIN_THINKING_TOKENS + 1 if self.prompt.thinking_budget else 1

    def supports_prefill(self) -> bool:
        return not self.prompt.is_thinking_enabled and claude.supports_prefill(self.model)

    def get_inherited_fields(self) -> Json:
        return select_fields(self.fields, _INHERITED_KEYS)

    def get_sampling_fields(self) -> Json:
        sampling = select_fields(get_object(self.fields, "inferenceConfig"), ("temperature", "topP"))
        return {"inferenceConfig": sampling} if sampling else {}

    def get_billing_terms(self) -> BillingTerms:
        cache_points = self._list_cache_points()
        match self.fields.get("serviceTier"):
            case {"type": str(name)}:
                service_tiers: tuple[str, ...] = (name,)
            case _:
                service_tiers = ()
        return BillingTerms(
            service_tiers=service_tiers, can_write_cache=True, has_long_cache_ttl=has_long_ttl(cache_points)
        )

    def build_count_request(self, path: str) -> tuple[str, Json] | None:
        model_path, _, _ = path.rpartition("/")
        return f"{model_path}/count-tokens", {"input": {"converse": select_fields(self.fields, _COUNT_REQUEST_KEYS)}}

    def remove_bound_reasoning(self) -> ParsedRequest | None:
        return claude.remove_bound_thinking(self, lambda block: "reasoningContent" in block)

    # Cache points are blocks of their own, each of which ends a cacheable prefix.

    def uses_prompt_cache(self) -> bool:
        return not is_claude(self.model) or bool(_list_message_cache_points(self.raw_messages))

    def add_cache_breakpoints(self, fields: Json, plan: CachePlan) -> Json:
        if not is_claude(self.model) or not self.raw_messages or self._list_cache_points():
            return fields
        cache_point = {"type": "default"}
        messages = list(fields["messages"])
        for end in plan.message_counts:
            _mark_prefix(messages, end, cache_point)
        fields = fields | {"messages": messages}
        if plan.includes_instructions and fields.get("system"):
            fields["system"] = [*fields["system"], {"cachePoint": cache_point}]
        elif plan.includes_instructions and self.prompt.tools:
            tools = [*fields["toolConfig"]["tools"], {"cachePoint": cache_point}]
            fields["toolConfig"] = fields["toolConfig"] | {"tools": tools}
        return fields

    def _mark_cache_prefix(self, messages: list[Json], end: int) -> None:
        later_points = _list_message_cache_points(messages[end:])
        earlier_points = self._list_header_cache_points() + _list_message_cache_points(messages[:end])
        if later_points and len(earlier_points) + len(later_points) < MAX_BREAKPOINTS:
            _mark_prefix(messages, end, later_points[0])

    def _list_cache_points(self) -> list[Json]:
        return self._list_header_cache_points() + _list_message_cache_points(self.raw_messages)

    def _list_header_cache_points(self) -> list[Json]:
        return _select_cache_points([*self._list_tool_entries(), *(self.fields.get("system") or ())])

    def _list_tool_entries(self) -> Sequence[Json]:
        return get_object(self.fields, "toolConfig").get("tools") or ()

    # Editing

    def _replace_media(self, message: Json, markers: Markers) -> Json:
        return message | {"content": blocks.replace_media(message["content"], markers)}

    def _is_leading_block(self, block: Json) -> bool:
        return "toolResult" in block

    def _parse_attachment(self, block: Json) -> Attachment | None:
        return blocks.parse_attachment(block)

    def _write_attachment(self, block: Json, text: str) -> Json:
        return blocks.write_source_text(block, text) or super()._write_attachment(block, text)

    def _replace_message_texts(self, message: Json, replacements: Mapping[str, str]) -> Json:
        message = super()._replace_message_texts(message, replacements)
        excerpts = frozenset(replacements.values())
        content = [blocks.split_result_excerpts(block, excerpts) for block in message.get("content") or ()]
        return message | {"content": content}

    def _surround_content(self, content: Any, text_before: str, text_after: str) -> Any:
        return super()._surround_content(content or [], text_before, text_after)

    def _write_output_limit(self, fields: Json, output_limit: int) -> None:
        fields["inferenceConfig"] = get_object(self.fields, "inferenceConfig") | {"maxTokens": output_limit}
        if thinking_budget := self._scale_thinking_budget(output_limit):
            model_fields = self.fields[_MODEL_FIELDS_KEY]
            budget_field = {"budget_tokens": max(thinking_budget, claude.MIN_THINKING_TOKENS)}
            thinking = model_fields[self._thinking_key] | budget_field
            fields[_MODEL_FIELDS_KEY] = model_fields | {self._thinking_key: thinking}

    def _write_tools(self, fields: Json, tools: Mapping[int, Tool]) -> None:
        entries = [_encode_tool(tool) for tool in tools.values()]
        if cache_points := _select_cache_points(self._list_tool_entries()):
            entries.append({"cachePoint": cache_points[-1]})
        fields["toolConfig"] = self.fields["toolConfig"] | {"tools": entries}

    def _append_tool(self, fields: Json, definition: Json) -> None:
        tools = [*self._list_tool_entries(), definition]
        fields["toolConfig"] = get_object(self.fields, "toolConfig") | {"tools": tools}

    def _write_instructions(self, fields: Json, edit_content: Callable[[Any], Any]) -> None:
        if system := edit_content(self.fields.get("system")):
            fields["system"] = system


def _select_cache_points(entries: Sequence[Json]) -> list[Json]:
    return [entry["cachePoint"] for entry in entries if "cachePoint" in entry]


def _list_message_cache_points(messages: Sequence[Json]) -> list[Json]:
    return _select_cache_points([block for message in messages for block in message.get("content") or ()])


def _mark_prefix(messages: list[Json], end: int, cache_point: Json) -> None:
    """Make the last of `messages[:end]` that can end in a cache point do so."""
    for index in reversed(range(end)):
        content = messages[index].get("content")
        if not content or messages[index]["role"] == "system":
            continue
        if "cachePoint" in content[-1]:
            return
        if not _CACHEABLE_BLOCK_TYPES.isdisjoint(content[-1]):
            messages[index] = messages[index] | {"content": [*content, {"cachePoint": cache_point}]}
            return


def _find_tool_changes(messages: Sequence[Message]) -> list[int]:
    """Return the indexes of the messages that add or remove a tool."""
    return [
        index
        for index, message in enumerate(messages)
        if any(isinstance(part, Opaque) and part.kind in _TOOL_CHANGE_TYPES for part in message.parts)
    ]


def _parse_tool(entry: Json) -> Tool | None:
    """Return the tool of an entry of `toolConfig.tools`, or None for a cache point."""
    if "cachePoint" in entry:
        return None
    if "toolSpec" not in entry:
        name = get_string(get_object(entry, "systemTool"), "name")
        return Tool(name=name, description="", parameters=None, source=entry, kind=name or "systemTool")
    spec = get_object(entry, "toolSpec")
    parameters = get_object(get_object(spec, "inputSchema"), "json")
    return Tool(get_string(spec, "name"), get_string(spec, "description"), parameters or None, source=entry)


def _encode_tool(tool: Tool) -> Json:
    if "toolSpec" not in tool.source:
        return dict(tool.source)
    spec = dict(tool.source["toolSpec"])
    if tool.description:
        spec["description"] = tool.description
    if tool.parameters:
        spec["inputSchema"] = {"json": tool.parameters}
    return {**tool.source, "toolSpec": spec}


def _parse_schema(output_config: Json) -> Schema | None:
    definition = get_object(get_object(get_object(output_config, "textFormat"), "structure"), "jsonSchema")
    if not definition:
        return None
    schema = parse_json_object(get_string(definition, "schema"))
    if schema is None:
        raise MalformedField("textFormat.structure.jsonSchema.schema", "should be a JSON object, as a string")
    return Schema(get_string(definition, "name"), get_string(definition, "description"), schema)
