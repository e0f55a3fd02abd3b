"""Parses and edits a Gemini request: the REST body, or the SDK's `contents=` and `config=` arguments."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from windowfit.formats.attachments import Attachment
from windowfit.formats.base import ParsedRequest
from windowfit.formats.content import update_tool_definition
from windowfit.formats.gemini.contents import normalize_contents, parse_content, parse_media_resolution
from windowfit.formats.gemini.fields import ensure_list, get_field, get_object_field, resolve_key
from windowfit.formats.gemini.media_parts import replace_media_parts
from windowfit.formats.json_fields import (
    Json,
    get_integer,
    get_object,
    get_string,
    get_text,
    parse_list,
    parse_object,
    select_fields,
)
from windowfit.formats.media_blocks import Markers
from windowfit.formats.parse_cache import MessageListParser
from windowfit.formats.sdk_objects import build_class_schema, convert_sdk_objects
from windowfit.messages import Media, Prompt, Schema, Tool
from windowfit.prices import BillingTerms

_TOOL_CHOICES: dict[str, Literal["none", "required"]] = {"NONE": "none", "ANY": "required"}
_MIN_THINKING_BUDGETS = {"2.5-flash-lite": 512, "2.5-pro": 128}
_VERTEX_COUNT_REQUEST_KEYS = ("contents", "systemInstruction", "system_instruction", "tools", "generationConfig")


class GeminiRequest(ParsedRequest):
    """The SDK's `config` has the fields that the REST body divides between its top level and `generationConfig`."""

    content_key = "parts"
    object_keys = frozenset({"args", "response"})
    text_keys = object_keys | {
        "parts",
        "text",
        "functionCall",
        "function_call",
        "functionResponse",
        "function_response",
    }

    @property
    def _is_sdk_request(self) -> bool:
        if "config" in self.fields:
            return True
        return "model" in self.fields and resolve_key(self.fields, "generationConfig") not in self.fields

    @property
    def _generation_config_key(self) -> str:
        return "config" if self._is_sdk_request else resolve_key(self.fields, "generationConfig")

    def _list_raw_messages(self) -> Sequence[Json]:
        return normalize_contents(self.fields.get("contents"), "contents")

    def _parse_prompt(self, parse_messages: MessageListParser) -> Prompt:
        settings = get_object(self.fields, "config") if "config" in self.fields else self.fields
        generation_config = get_object(self.fields, self._generation_config_key)
        calling_config = get_object_field(get_object_field(settings, "toolConfig"), "functionCallingConfig")
        thinking_config = get_object_field(generation_config, "thinkingConfig")
        thinking_budget = _get_integer_field(thinking_config, "thinkingBudget")
        raw_tool_groups = [_normalize_tool_group(group) for group in ensure_list(settings.get("tools"))]
        self._tool_groups = parse_list(raw_tool_groups, "tools", _parse_tool_group)
        system_contents = normalize_contents(get_field(settings, "systemInstruction"), "systemInstruction")
        return Prompt(
            self.api,
            parse_messages(self.raw_messages, "contents", parse_content),
            instructions=tuple(parse_list(_list_parts(system_contents), "systemInstruction.parts", get_text)),
            tools=tuple(tool for group in self._tool_groups for tool in group),
            tool_choice=_TOOL_CHOICES.get(get_string(calling_config, "mode").upper(), "auto"),
            referenced_tool_names=tuple(map(str, ensure_list(get_field(calling_config, "allowedFunctionNames")))),
            schema=_parse_schema(generation_config),
            is_thinking_enabled=bool(thinking_budget or get_field(thinking_config, "thinkingLevel")),
            thinking_budget=thinking_budget if thinking_budget and thinking_budget > 0 else None,
            output_limit=parse_object(
                self.fields, self._generation_config_key, lambda config: _get_integer_field(config, "maxOutputTokens")
            )
            or None,
            choice_count=_get_integer_field(generation_config, "candidateCount") or 1,
            media_detail=parse_media_resolution(get_field(generation_config, "mediaResolution")) or None,
            server_input_fields=("cachedContent",) if get_field(settings, "cachedContent") else (),
        )

    @property
    def min_output_tokens(self) -> int:
        return self._min_thinking_budget + 1 if self.prompt.thinking_budget else 1

    @property
    def _min_thinking_budget(self) -> int:
        model = (self.model or "").lower()
        return next((tokens for name, tokens in _MIN_THINKING_BUDGETS.items() if name in model), 0)

    def get_billing_terms(self) -> BillingTerms:
        settings = self.fields.get("config") or self.fields
        service_tier = get_field(settings, "serviceTier")
        modalities = get_field(get_object(self.fields, self._generation_config_key), "responseModalities")
        return BillingTerms(
            service_tiers=(service_tier.lower(),) if isinstance(service_tier, str) else (),
            has_audio_output="AUDIO" in str(modalities).upper(),
        )

    def can_hide_calls(self) -> bool:
        """With `streamFunctionCallArguments`, a call arrives in parts that have no name."""
        calling_config = get_object_field(get_object_field(self.fields, "toolConfig"), "functionCallingConfig")
        return super().can_hide_calls() and not get_field(calling_config, "streamFunctionCallArguments")

    def build_count_request(self, path: str) -> tuple[str, Json] | None:
        model_path, _, _ = path.rpartition(":")
        count_path = f"{model_path}:countTokens"
        if "/publishers/" in path:  # Vertex takes the fields at the top level.
            return count_path, select_fields(self.fields, _VERTEX_COUNT_REQUEST_KEYS)
        return count_path, {"generateContentRequest": self.fields | {"model": f"models/{self.model}"}}

    def _replace_media(self, message: Json, markers: Markers) -> Json:
        return replace_media_parts(message, markers)

    def _is_leading_block(self, block: Json) -> bool:
        return get_field(block, "functionResponse") is not None

    def _parse_attachment(self, block: Json) -> Attachment | None:
        blob = get_object_field(block, "inlineData")
        if not blob:
            return None
        *_, content = parse_content({"parts": [block]}).parts
        return Attachment(str(get_field(blob, "displayName") or ""), content) if isinstance(content, Media) else None

    def _get_writable_settings(self, fields: Json) -> Json:
        """Return the object in `fields` that takes `tools` and `systemInstruction`, copied if it is the caller's."""
        has_only_sdk_arguments = self._is_sdk_request and self.fields.keys() <= {"model", "contents"}
        return _replace_with_copy(fields, "config") if "config" in self.fields or has_only_sdk_arguments else fields

    def _write_output_limit(self, fields: Json, output_limit: int) -> None:
        config_key = self._generation_config_key
        generation_config = _replace_with_copy(fields, config_key)
        limit_key = resolve_key(generation_config, "maxOutputTokens")
        if limit_key not in generation_config and config_key != "generationConfig":
            limit_key = "max_output_tokens"
        generation_config[limit_key] = output_limit
        if thinking_budget := self._scale_thinking_budget(output_limit):
            thinking_config = _replace_with_copy(generation_config, resolve_key(generation_config, "thinkingConfig"))
            thinking_config[resolve_key(thinking_config, "thinkingBudget")] = max(
                thinking_budget, self._min_thinking_budget
            )

    def _write_tools(self, fields: Json, tools: Mapping[int, Tool]) -> None:
        settings = self._get_writable_settings(fields)
        groups = []
        start = 0
        for raw_group, group in zip(ensure_list(settings["tools"]), self._tool_groups, strict=True):
            kept_tools = [tools[index] for index in range(start, start + len(group)) if index in tools]
            start += len(group)
            if kept_tools:
                groups.append(raw_group if callable(raw_group) else _encode_tool_group(raw_group, kept_tools))
        settings["tools"] = groups

    def _accepts_added_function(self) -> bool:
        """Cached content forbids `tools`. Before Gemini 3, functions exclude built-in tools and structured output."""
        prompt = self.prompt
        if prompt.server_input_fields or prompt.referenced_tool_names:
            return False
        has_functions = any(tool.kind == "function" for tool in prompt.tools)
        return has_functions or not (prompt.tools or self.has_structured_output())

    def _append_tool(self, fields: Json, definition: Json) -> None:
        settings = self._get_writable_settings(fields)
        groups = list(ensure_list(settings.get("tools")))
        # Some endpoints accept only one group of declarations.
        for index, group in enumerate(groups):
            if isinstance(group, dict) and get_field(group, "functionDeclarations"):
                key = resolve_key(group, "functionDeclarations")
                groups[index] = {**group, key: [*ensure_list(group[key]), definition]}
                break
        else:
            groups.append({"functionDeclarations": [definition]})
        settings["tools"] = groups

    def _write_instructions(self, fields: Json, edit_content: Callable[[Any], Any]) -> None:
        settings = self._get_writable_settings(fields)
        key = resolve_key(settings, "systemInstruction")
        contents = normalize_contents(convert_sdk_objects(settings.get(key)), key)
        if parts := edit_content(_list_parts(contents)):
            first_content = contents[0] if contents else {}
            settings[key] = {**first_content, "parts": parts}


def _get_integer_field(parent: Json, name: str) -> int | None:
    return get_integer(parent, resolve_key(parent, name))


def _replace_with_copy(parent: Json, key: str) -> Json:
    """Replace the object field `key` of `parent` with a mutable copy, and return the copy."""
    copy: Json = convert_sdk_objects(parent.get(key) or {})
    parent[key] = copy
    return copy


def _list_parts(contents: list[Json]) -> list[Any]:
    return [part for content in contents for part in ensure_list(content.get("parts"))]


def _normalize_tool_group(group: Any) -> Any:
    """Return a Python function as the declaration that the SDK derives from its signature and docstring."""
    if not callable(group):
        return group
    from google.genai.types import FunctionDeclaration

    declaration = FunctionDeclaration.from_callable_with_api_option(callable=group)
    return {"functionDeclarations": [convert_sdk_objects(declaration)]}


def _get_parameters_key(declaration: Json) -> str:
    if get_field(declaration, "parametersJsonSchema"):
        return resolve_key(declaration, "parametersJsonSchema")
    return "parameters"


def _parse_function_declaration(declaration: Json) -> Tool:
    return Tool(
        name=get_string(declaration, "name"),
        description=get_string(declaration, "description"),
        parameters=get_object(declaration, _get_parameters_key(declaration)) or None,
        source=declaration,
    )


def _parse_tool_group(group: Json) -> list[Tool]:
    """Return the functions of one entry of `tools`, followed by its built-in tools."""
    functions_key = resolve_key(group, "functionDeclarations")
    builtin_tools = [
        Tool(name=name, description="", parameters=None, source={name: value}, kind=name)
        for name, value in group.items()
        if name != functions_key and value is not None
    ]
    return parse_list(ensure_list(group.get(functions_key)), functions_key, _parse_function_declaration) + builtin_tools


def _encode_tool_group(raw_group: Any, tools: list[Tool]) -> Json:
    """Return the entry of `tools` that has the spelling of `raw_group` and only the given `tools`."""
    group = convert_sdk_objects(raw_group)
    declarations = []
    builtin_tools = {}
    for tool in tools:
        if tool.kind == "function":
            declaration = dict(tool.source)
            declarations.append(update_tool_definition(declaration, tool, _get_parameters_key(declaration)))
        else:
            builtin_tools[tool.name] = group[tool.name]
    if not declarations:
        return builtin_tools
    return {resolve_key(group, "functionDeclarations"): declarations, **builtin_tools}


def _parse_schema(generation_config: Json) -> Schema | None:
    schema = get_field(generation_config, "responseJsonSchema") or get_field(generation_config, "responseSchema")
    if schema is None:
        return None
    if hasattr(type(schema), "model_dump"):
        schema = convert_sdk_objects(schema)
    if isinstance(schema, dict):
        return Schema(name="", description="", schema=schema)
    return build_class_schema(schema, "responseSchema")
