"""Parses and edits an Anthropic Messages request."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from windowfit.formats import claude
from windowfit.formats.anthropic import compaction, rendering, sources
from windowfit.formats.anthropic.thinking import allows_drop_block
from windowfit.formats.attachments import Attachment
from windowfit.formats.base import ParsedRequest
from windowfit.formats.cache_breakpoints import BreakpointSyntax, CachePlan, has_long_ttl
from windowfit.formats.content import merge_text_runs, update_tool_definition
from windowfit.formats.edits import Edits, NewMessage
from windowfit.formats.json_fields import (
    Json,
    build_opaque,
    encode_compact,
    get_choice,
    get_integer,
    get_object,
    get_string,
    get_text,
    parse_blocks,
    parse_list,
    parse_media_field,
    parse_object,
    select_fields,
)
from windowfit.formats.media_blocks import Markers, replace_media_blocks
from windowfit.formats.parse_cache import MessageListParser
from windowfit.formats.sdk_objects import build_class_schema
from windowfit.messages import (
    Media,
    Message,
    Opaque,
    Part,
    Prompt,
    Reasoning,
    Role,
    Schema,
    Tool,
    ToolCall,
    ToolResult,
    find_results_of_stored_calls,
)
from windowfit.model_names import is_claude
from windowfit.prices import BillingTerms

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_TOOL_CHOICES: dict[str | None, Literal["auto", "none", "required", "named"]] = {
    None: "auto",
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "named",
}
_RESULT_BLOCK_TYPES = ("tool_result", "mcp_tool_result")
_PINNED_BLOCK_TYPES = ("compaction", "tool_addition", "tool_removal", "container_upload", "mcp_tool_listing")
_COUNT_REQUEST_KEYS = (
    "model",
    "messages",
    "system",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
    "output_format",
    "mcp_servers",
)
_BREAKPOINTS = BreakpointSyntax(
    key="cache_control",
    default_value={"type": "ephemeral"},
    roles=("user", "assistant"),
    other_block_types=("tool_use", "tool_result", "image", "document", "search_result"),
)


class AnthropicRequest(ParsedRequest):
    text_keys = frozenset({"content", "text", "input"})
    object_keys = frozenset({"input"})

    def _parse_prompt(self, parse_messages: MessageListParser) -> Prompt:
        fields = self.fields
        messages = parse_messages(self.raw_messages, "messages", _parse_message)
        tool_choice = get_object(fields, "tool_choice")
        thinking_budget = parse_object(fields, "thinking", lambda thinking: get_integer(thinking, "budget_tokens"))
        tools = tuple(parse_list(fields.get("tools"), "tools", _parse_tool))
        named_tools = [get_string(tool_choice, "name")]
        pinned_indexes = self._apply_server_rendering(messages, tools, named_tools)
        if fields.get("thread"):  # The server rejects a turn whose tools differ from those of its thread.
            named_tools += [tool.name for tool in tools]
            pinned_indexes += find_results_of_stored_calls(messages)
        if thinking_budget and (thinking_index := claude.find_required_thinking(messages)) is not None:
            pinned_indexes.append(thinking_index)
        return Prompt(
            self.api,
            messages,
            instructions=tuple(filter(None, parse_blocks(fields, "system", get_text))),
            tools=tools,
            tool_choice=parse_object(fields, "tool_choice", lambda choice: get_choice(choice, "type", _TOOL_CHOICES)),
            referenced_tool_names=tuple(filter(None, named_tools)),
            can_call_in_parallel=not tool_choice.get("disable_parallel_tool_use"),
            schema=_parse_schema(fields.get("output_format") or get_object(fields, "output_config").get("format")),
            is_thinking_enabled=get_object(fields, "thinking").get("type") not in (None, "disabled"),
            thinking_budget=thinking_budget,
            is_citing_enabled=any(message.has_citable_source for message in messages),
            has_task_budget=bool(get_object(fields, "output_config").get("task_budget")),
            output_limit=get_integer(fields, "max_tokens"),
            pinned_indexes=tuple(pinned_indexes),
            server_input_fields=("thread",) if fields.get("thread") else (),
        )

    def _apply_server_rendering(
        self, messages: list[Message], tools: Sequence[Tool], tool_names: list[str]
    ) -> list[int]:
        """Adjust `messages` to what the model reads. Append their tools to `tool_names`, and return indexes to pin."""
        pinned_indexes = []
        referencing_indexes = []
        self._compaction_index: int | None = None
        for index, block in rendering.iterate_opaque_blocks(messages):
            if names := rendering.list_referenced_tools(block):
                tool_names += names
                referencing_indexes.append(index)
            if block.kind in _PINNED_BLOCK_TYPES:
                pinned_indexes.append(index)
            if block.kind == "compaction" and _has_summary(self.raw_messages[index]):
                self._compaction_index = index
        if referencing_indexes:
            rendering.expand_tool_references(messages, sorted(set(referencing_indexes)), tools)
        if any(tool.kind.startswith("wait_") for tool in tools):  # A request with a running call must have this tool.
            pinned_indexes += rendering.detach_async_results(messages, self.raw_messages)
        if self.model is None or is_claude(self.model):  # Other servers of this format render every message.
            rendering.hide_cleared_messages(messages, self.raw_messages)
            if self._compaction_index:
                rendering.hide_compacted_messages(messages, self._compaction_index)
                pinned_indexes += range(self._compaction_index)
        return pinned_indexes

    @property
    def has_server_conversation(self) -> bool:
        # Each response of a thread can be continued only once, and a stream reports its id before a second round.
        return bool(self.fields.get("thread"))

    @property
    def min_output_tokens(self) -> int:
        return claude.MIN_THINKING_TOKENS + 1 if self.prompt.thinking_budget else 1

    def supports_prefill(self) -> bool:
        return not self.prompt.is_thinking_enabled and claude.supports_prefill(self.model)

    def can_provider_drop_reasoning(self) -> bool:
        return allows_drop_block(self.fields) and self.remove_bound_reasoning() is not None

    def remove_bound_reasoning(self) -> ParsedRequest | None:
        return claude.remove_bound_thinking(self, lambda block: block.get("type") in claude.THINKING_BLOCK_TYPES)

    def build_count_request(self, path: str) -> tuple[str, Json] | None:
        if not path.endswith("/messages"):  # A Bedrock or Vertex path
            return None
        return f"{path}/count_tokens", select_fields(self.fields, _COUNT_REQUEST_KEYS)

    def can_defer_tools(self) -> bool:
        return any(tool.kind.startswith("tool_search_tool_") and not tool.is_deferred for tool in self.prompt.tools)

    def uses_prompt_cache(self) -> bool:
        return bool(self.fields.get("cache_control") or _BREAKPOINTS.find_message_breakpoints(self.raw_messages))

    def get_billing_terms(self) -> BillingTerms:
        modifiers = (self.fields.get("speed"), self.fields.get("inference_geo"))
        return BillingTerms(
            service_tiers=tuple(name for name in modifiers if isinstance(name, str)),
            can_write_cache=True,
            has_long_cache_ttl=has_long_ttl(self._list_breakpoints()),
        )

    def add_cache_breakpoints(self, fields: Json, plan: CachePlan) -> Json:
        if not is_claude(self.model) or self.has_server_conversation or self._list_breakpoints():
            return fields
        fields = fields | {"messages": _BREAKPOINTS.mark_prefixes(fields["messages"], plan.message_counts)}
        if not plan.includes_instructions:
            return fields
        value = dict(_BREAKPOINTS.default_value)
        if system := _BREAKPOINTS.mark_content(fields.get("system"), value):
            return fields | {"system": system}
        return fields | {"tools": _mark_last_tool(fields["tools"], value)} if self.prompt.tools else fields

    def _list_header_blocks(self) -> list[Any]:
        """Return the tools and the blocks of `system`. A string has no breakpoint, so it is omitted."""
        system = self.fields.get("system")
        return [*(self.fields.get("tools") or ()), *(system if isinstance(system, list | tuple) else ())]

    def _list_breakpoints(self) -> list[Any]:
        header_breakpoints = _BREAKPOINTS.find_breakpoints([self.fields, *self._list_header_blocks()])
        return header_breakpoints + _BREAKPOINTS.find_message_breakpoints(self.raw_messages)

    def _replace_media(self, message: Json, markers: Markers) -> Json:
        blocks = []
        for block in message["content"]:
            if block.get("type") in ("tool_result", "mcp_tool_result") and block.get("content"):
                blocks.append({**block, "content": self._replace_blocks(block["content"], markers)})
            else:
                blocks += self._replace_blocks([block], markers)
        return {**message, "content": blocks}

    def _replace_blocks(self, content: Any, markers: Markers) -> Any:
        return replace_media_blocks(content, markers, _parse_content_block, self.format.build_text_block)

    def _is_leading_block(self, block: Json) -> bool:
        return block.get("type") in ("tool_result", "compaction")

    def _parse_attachment(self, block: Json) -> Attachment | None:
        title = str(block.get("title") or "")
        if (text := sources.get_source_text(block)) is not None:
            return Attachment(title, text, is_search_result=block["type"] == "search_result")
        if block.get("type") == "document" and isinstance(media := _parse_content_block(block), Media):
            return Attachment(title, media)
        return None

    def _write_attachment(self, block: Json, text: str) -> Json:
        return sources.write_source_text(block, text)

    def _replace_message_texts(self, message: Json, replacements: Mapping[str, str]) -> Json:
        message = super()._replace_message_texts(message, replacements)
        if not isinstance(message.get("content"), list):
            return message
        blocks = [
            {**block, "content": sources.replace_source_blocks(block["content"], replacements)}
            if block.get("type") in _RESULT_BLOCK_TYPES and isinstance(block.get("content"), list)
            else block
            for block in message["content"]
        ]
        return {**message, "content": blocks}

    def _write_output_limit(self, fields: Json, output_limit: int) -> None:
        fields["max_tokens"] = output_limit
        if thinking_budget := self._scale_thinking_budget(output_limit):
            fields["thinking"] = {
                **self.fields["thinking"],
                "budget_tokens": max(thinking_budget, claude.MIN_THINKING_TOKENS),
            }

    def _write_tools(self, fields: Json, tools: Mapping[int, Tool]) -> None:
        definitions = [update_tool_definition(dict(tool.source), tool, "input_schema") for tool in tools.values()]
        # The cache breakpoint after the definitions must remain even if the tool that had it is dropped.
        if cache_control := self.prompt.tools[-1].source.get("cache_control"):
            definitions = _mark_last_tool(definitions, cache_control)
        fields["tools"] = definitions

    def _write_instructions(self, fields: Json, edit_content: Callable[[Any], Any]) -> None:
        if system := edit_content(self.fields.get("system") or None):
            fields["system"] = system

    def _mark_cache_prefix(self, messages: list[Json], end: int) -> None:
        _BREAKPOINTS.copy_breakpoint(messages, end, self._list_header_blocks(), self.fields.get("cache_control"))

    def _build_edited_messages(self, edits: Edits, entries: Sequence[int | NewMessage]) -> list[Json]:
        index = self._compaction_index
        if index is None or index not in entries:
            return super()._build_edited_messages(edits, entries)
        edits = compaction.move_attached_texts(edits, index, self.raw_messages)
        messages = super()._build_edited_messages(edits, entries)
        return compaction.move_new_messages(messages, entries, index, self.prompt.messages)


def _has_summary(message: Json) -> bool:
    """Return whether `message` has the block of a successful compaction. The server ignores a failed one."""
    return any(block.get("type") == "compaction" and block.get("content") for block in message["content"])


def _mark_last_tool(definitions: Sequence[Json], cache_control: Any) -> list[Json]:
    """Return a copy of `definitions` with a breakpoint on the last that is not deferred."""
    marked = list(definitions)
    for index in reversed(range(len(marked))):
        if not marked[index].get("defer_loading"):
            marked[index] = {**marked[index], "cache_control": marked[index].get("cache_control") or cache_control}
            break
    return marked


def _parse_message(message: Json) -> Message:
    role = get_choice(message, "role", _ROLES)
    content = message.get("content")
    if type(content) is str:
        return Message(role, (content,))
    parts = parse_blocks(message, "content", _parse_block)
    has_only_results = role == "user" and parts and all(isinstance(part, ToolResult) for part in parts)
    has_citable_source = sources.has_citable_source(content)
    return Message("tool" if has_only_results else role, tuple(parts), has_citable_source=has_citable_source)


def _parse_block(block: Json) -> Part:
    block_type = get_string(block, "type")
    if block_type in claude.THINKING_BLOCK_TYPES:
        return Reasoning(get_string(block, "thinking"), get_string(block, "signature") or get_string(block, "data"))
    if block_type.endswith("tool_use"):
        return ToolCall(get_string(block, "id"), get_string(block, "name"), encode_compact(block.get("input") or {}))
    if block_type in _RESULT_BLOCK_TYPES:
        return ToolResult(get_string(block, "tool_use_id"), None, _parse_result_content(block))
    if block_type.endswith("tool_result"):
        return ToolResult(get_string(block, "tool_use_id"), None, (build_opaque(block),))
    return _parse_content_block(block)


def _parse_result_content(result: Json) -> tuple[str | Media | Opaque, ...]:
    items = parse_blocks(result, "content", _parse_content_block)
    if not any(isinstance(item, Opaque) for item in items):
        return merge_text_runs(items)
    return sources.merge_source_blocks(result["content"], items)


def _parse_content_block(block: Json) -> str | Media | Opaque:
    block_type = get_string(block, "type")
    if block_type == "text":
        return get_string(block, "text")
    if block_type in ("image", "document"):
        typed_source = {"type": block_type, "source": get_object(block, "source")}
        if media := parse_media_field(typed_source, "source"):
            media.caption = "\n".join(filter(None, (get_string(block, "title"), get_string(block, "context"))))
            return media
    return build_opaque(block)


def _parse_tool(definition: Json) -> Tool:
    tool_type = get_string(definition, "type")
    return Tool(
        name=get_string(definition, "name") or get_string(definition, "mcp_server_name") or tool_type,
        description=get_string(definition, "description"),
        parameters=get_object(definition, "input_schema") or None,
        source=definition,
        kind="function" if tool_type in ("", "custom") else tool_type,
        is_deferred=definition.get("defer_loading") is True,
    )


def _parse_schema(output_format: object) -> Schema | None:
    if output_format is None:
        return None
    if isinstance(output_format, dict):
        return Schema(name="", description="", schema=get_object(output_format, "schema"))
    return build_class_schema(output_format, "output_format")
