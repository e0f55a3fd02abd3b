"""The interface of a wire format: `WireFormat` describes the API, and `ParsedRequest` is one request to it.

To add a format, subclass `WireFormat` in the `__init__.py` of a new package, and add an instance to
`registry.FORMATS`. Every format object is created at import time, so it imports its request and response modules on
first use.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import TYPE_CHECKING, Any, ClassVar

from windowfit.errors import InvalidInput
from windowfit.formats.attachments import Attachment, quote_attachment, replace_block_texts
from windowfit.formats.content import fill_outlets, replace_texts, surround_content
from windowfit.formats.edits import Edits, NewMessage
from windowfit.formats.http_protocol import HttpProtocol
from windowfit.formats.json_fields import Json, MalformedField, parse_list
from windowfit.formats.media_blocks import Markers, measure_body_bytes
from windowfit.formats.parse_cache import MessageListParser, create_reusing_parser, parse_messages_cached
from windowfit.formats.sdk_objects import convert_sdk_objects, is_given
from windowfit.formats.shared_fields import INHERITED_KEYS, has_output_constraint, select_sampling_fields
from windowfit.messages import MAX_TOOLS, Api, Prompt, Role, Tool, get_texts
from windowfit.prices import BillingTerms

if TYPE_CHECKING:
    from windowfit.formats.cache_breakpoints import CachePlan
    from windowfit.formats.citations import CitationSyntax


class WireFormat(HttpProtocol):
    """A provider API: its HTTP protocol, and how its requests are recognised, built and parsed."""

    name: ClassVar[Api]
    messages_key: ClassVar[str]
    """The request field that holds the conversation."""
    model_prefixes: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the names of models whose native format this is."""
    has_model_field: ClassVar[bool] = True
    """Whether the HTTP body names the model. Otherwise only the path does."""
    model_key: ClassVar[str] = "model"
    """The field that names the model, in the body or in the arguments of the SDK."""
    requires_messages: ClassVar[bool] = True
    requires_output_limit: ClassVar[bool] = False
    requires_system_between_turns: ClassVar[bool] = False
    """Whether a system message inside the conversation must follow a user message and precede an assistant message."""
    bills_cache_writes: ClassVar[bool] = False
    """Whether input that is written to the prompt cache can cost more than other input."""

    @abstractmethod
    def matches_body(self, fields: Json, model: str) -> bool:
        """Return whether the unvalidated body `fields` is in this format, given that no earlier format matched."""

    @abstractmethod
    def load_request_class(self) -> type[ParsedRequest]: ...

    def parse_request(
        self, fields: Json, model: str | None, parse_messages: MessageListParser = parse_list
    ) -> ParsedRequest:
        """Parse `fields` as a request to `model` in this format. Raise `InvalidInput` if it is malformed."""
        return self.load_request_class()(self, fields, model, parse_messages)

    def build_text_block(self, text: str) -> Json:
        return {"type": "text", "text": text}

    def build_message(self, role: Role, text: str) -> Json:
        return {"role": role, "content": text}

    def build_function_tool(self, name: str, description: str, parameters: Json) -> Json:
        """Return the definition of a function whose arguments follow the JSON schema `parameters`."""
        return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}

    @abstractmethod
    def build_schema_fields(self, schema: Json) -> Json:
        """Return the request fields that constrain the response to the JSON `schema`."""

    def build_empty_request(self, model: str) -> ParsedRequest:
        """Return a request to `model` that has no messages."""
        model_fields = {"model": model} if self.has_model_field else {}
        return self.parse_request({self.messages_key: [], **model_fields}, model)

    def build_question_request(self, model: str, question: str, instructions: str = "") -> ParsedRequest:
        """Return a request to `model` whose only user message is `question`."""
        model_fields = {"model": model} if self.has_model_field else {}
        fields = {**model_fields, self.messages_key: [self.build_message("user", question)]}
        return self.parse_request(fields, model).with_edits(Edits(instructions=(instructions, "")))

    def create_citation_syntax(self) -> CitationSyntax | None:
        """Return None if no citation of this format refers to a block of the request."""
        return None


class ParsedRequest(ABC):
    """A request in one wire format. It is never mutated: an edited copy shares the unchanged values with it."""

    content_key: ClassVar[str] = "content"
    text_keys: ClassVar[frozenset[str]]
    """The keys on the paths from a message to the texts of its parts."""
    object_keys: ClassVar[frozenset[str]] = frozenset()
    """The `text_keys` whose object value is parsed as one JSON text."""

    def __init__(
        self, wire_format: WireFormat, raw_fields: Json, model: str | None, parse_messages: MessageListParser
    ) -> None:
        self.format = wire_format
        self.model = model
        self.raw_fields = raw_fields
        """The request as the caller passed it, with any SDK objects and omission markers."""
        self.fields = {key: value for key, value in raw_fields.items() if is_given(value)}
        """The request without omission markers. SDK objects are converted if parsing requires that."""
        try:
            try:
                self._parse_fields(parse_messages)
            except MalformedField:  # Most requests are plain JSON, so SDK objects are only converted after a failure.
                self.fields = convert_sdk_objects(self.fields)
                self._parse_fields(parse_messages)
        except MalformedField as error:
            raise InvalidInput(f"In this {self.api} request, `{error.path}` {error.problem}.") from None
        except RecursionError:
            raise InvalidInput("The request is nested hundreds of levels deep, or contains itself.") from None
        if len(self.prompt.tools) > MAX_TOOLS:
            raise InvalidInput(f"The request is past the limit of {MAX_TOOLS:,} tools. Send fewer.")

    def _parse_fields(self, parse_messages: MessageListParser) -> None:
        self.raw_messages = self._list_raw_messages()
        """The messages in the wire format, with the same indexes as `prompt.messages`."""
        self.prompt = self._parse_prompt(parse_messages)
        if (self.prompt.output_limit or 0) < 0:  # Some servers treat a negative limit as none.
            self.prompt.output_limit = None
        self.prompt.choice_count = max(self.prompt.choice_count, 1)

    def _list_raw_messages(self) -> Sequence[Json]:
        """Return the messages, expanded if the format has a short form for them."""
        return self.fields.get(self.format.messages_key) or ()

    @abstractmethod
    def _parse_prompt(self, parse_messages: MessageListParser) -> Prompt:
        """Return `fields` as a `Prompt`. Raise `MalformedField` if a field has the wrong type."""

    # Properties

    @property
    def api(self) -> Api:
        return self.format.name

    @property
    def min_output_tokens(self) -> int:
        """The lowest output limit that the provider accepts."""
        return 1

    @property
    def requested_window(self) -> int | None:
        """The window that the request tells the server to run the model with, if it sets one."""
        return None

    @property
    def has_stream_field(self) -> bool:
        """Whether the body has a truthy `stream` field of any type."""
        return bool(self.fields.get("stream"))

    @property
    def has_server_conversation(self) -> bool:
        """Whether the server appends this request and its response to a conversation that it stores."""
        return bool(self.fields.get("conversation"))

    @property
    def has_implicit_breakpoint(self) -> bool:
        """Whether the provider caches only at breakpoints, and by default sets one at the end of the request."""
        return False

    def get_billing_terms(self) -> BillingTerms:
        """Return what determines the prices, apart from audio input."""
        return BillingTerms(can_write_cache=self.format.bills_cache_writes)

    def get_prefill(self) -> str:
        """Return the text of a final assistant message that has only text, or an empty string."""
        if not self.prompt.messages:
            return ""
        message = self.prompt.messages[-1]
        is_prefill = message.role == "assistant" and all(isinstance(part, str) for part in message.parts)
        return "".join(get_texts(message)) if is_prefill else ""

    def get_attachments(self, message_index: int) -> dict[int, Attachment]:
        """Return the files, documents and search results of a user message, by their block index."""
        content = self.raw_messages[message_index].get(self.content_key)
        blocks = content if isinstance(content, list | tuple) else ()
        return {index: found for index, block in enumerate(blocks) if (found := self._parse_attachment(block))}

    def supports_prefill(self) -> bool:
        """Return whether the provider continues a final assistant message."""
        return False

    def has_structured_output(self) -> bool:
        """Return whether the request asks for output other than free text: JSON, a grammar or audio."""
        is_json_prefill = self.get_prefill().lstrip().startswith(("{", "["))
        return bool(self.prompt.schema) or has_output_constraint(self.fields) or is_json_prefill

    def requires_complete_response(self) -> bool:
        """Return whether a truncated response cannot be continued: structured output or several choices."""
        return self.has_structured_output() or self.prompt.choice_count > 1

    def get_inherited_fields(self) -> Json:
        """Return the fields that an auxiliary request must keep."""
        return {key: value for key, value in self.fields.items() if key in INHERITED_KEYS}

    def get_sampling_fields(self) -> Json:
        """Return the fields that control token sampling."""
        return select_sampling_fields(self.fields)

    def can_provider_drop_reasoning(self) -> bool:
        """Return whether the request has bound reasoning, and `WireFormat.enable_reasoning_drop` applies to it."""
        return False

    def create_citation_syntax(self) -> CitationSyntax | None:
        """Return None if citations cannot be translated. Their indexes also count the sources that a server holds."""
        return None if self.has_server_conversation else self.format.create_citation_syntax()

    def can_hide_calls(self) -> bool:
        """Return whether a call in the response can be answered in another round, without the client seeing it."""
        messages = self.prompt.messages
        is_prefilled = bool(messages) and messages[-1].role == "assistant"
        return self.prompt.choice_count == 1 and not (is_prefilled or self.has_server_conversation)

    def can_defer_tools(self) -> bool:
        """Return whether the request has a search tool with which the provider itself loads a deferred tool."""
        return False

    def uses_prompt_cache(self) -> bool:
        """Return whether the provider caches the prefix of this request."""
        return True

    def measure_bytes(self) -> int:
        """Return the size of the HTTP body."""
        return measure_body_bytes(self.fields | {self.format.messages_key: self.raw_messages})

    # Derived requests

    def with_model(self, model: str | None) -> ParsedRequest:
        """Return the same fields parsed as a request to `model`. The `model` field is not changed."""
        return self.format.parse_request(self.raw_fields, model)

    def with_edits(self, edits: Edits) -> ParsedRequest:
        return self.format.parse_request(self.apply_edits(edits), self.model)

    def with_output_limit(self, output_limit: int) -> ParsedRequest:
        return self.with_edits(Edits(output_limit=output_limit))

    def with_function(self, name: str, description: str, parameters: Json) -> ParsedRequest | None:
        """Return the request with one more function after its tools, or None if the model could not call it."""
        if self.prompt.tool_choice in ("none", "named") or not self._accepts_added_function():
            return None
        fields = dict(self.raw_fields)
        self._append_tool(fields, self.format.build_function_tool(name, description, parameters))
        return self.format.parse_request(fields, self.model, parse_messages_cached)

    def remove_bound_reasoning(self) -> ParsedRequest | None:
        """Return the request without the reasoning that an edit would invalidate, or None if it has none."""
        return None

    def replace_media(self, markers: Mapping[int, Mapping[int, str]]) -> ParsedRequest:
        """Return the request with text in place of attachments. `markers[i][n]` replaces the n-th of message `i`."""
        messages = list(self.raw_messages)
        for index, markers_by_ordinal in markers.items():
            messages[index] = self._replace_media(messages[index], map(markers_by_ordinal.get, count()))
        fields = self.raw_fields | {self.format.messages_key: messages}
        return self.format.parse_request(fields, self.model, parse_messages_cached)

    def build_continuation(self, note: str = "", assistant_text: str = "", user_text: str = "") -> ParsedRequest:
        """Return the request followed by `note`, `assistant_text` and `user_text`, each of which may be empty.

        `note` is appended to a final user message, or else becomes one. `assistant_text` replaces any prefill.
        """
        kept_count = len(self.raw_messages)
        if assistant_text and self.get_prefill():
            kept_count -= 1
        messages: list[int | NewMessage] = list(range(kept_count))
        edits = Edits(messages)
        if note and kept_count and self.prompt.messages[kept_count - 1].role == "user":
            edits.text_after[kept_count - 1] = note
        elif note:
            messages.append(NewMessage("user", note))
        if assistant_text:
            messages.append(NewMessage("assistant", assistant_text))
        if user_text:
            messages.append(NewMessage("user", user_text))
        return self.with_edits(edits)

    def build_auxiliary_request(
        self,
        model: str | None,
        text: str,
        output_limit: int,
        *,
        instructions: str = "",
        schema: Json | None = None,
        sampling_fields: Json | None = None,
    ) -> ParsedRequest:
        """Return a request to `model` whose only user message is `text`, with this request's inherited fields.

        `schema` is the JSON schema of the response.
        """
        fields = self.get_inherited_fields() | (sampling_fields or {})
        if "model" in self.fields:
            fields["model"] = model
        fields[self.format.messages_key] = [self.format.build_message("user", text)]
        if schema:
            fields |= self.format.build_schema_fields(schema)
        edits = Edits(instructions=(instructions, ""), output_limit=output_limit)
        return self.format.parse_request(fields, model).with_edits(edits)

    def build_count_request(self, path: str) -> tuple[str, Json] | None:
        """Return the path and body that make the provider count this request to `path`, or None if it cannot."""
        return None

    # Editing

    def apply_edits(self, edits: Edits) -> Json:
        """Return a copy of `raw_fields` with `edits` applied."""
        fields = dict(self.raw_fields)
        messages_key = self.format.messages_key
        if edits.messages is not None:
            fields[messages_key] = self._build_edited_messages(edits, edits.messages)
        elif type(fields.get(messages_key)) is list:
            fields[messages_key] = fields[messages_key].copy()  # Callers append the response to this list.
        if edits.tools is not None:
            self._write_tools(fields, edits.tools)
        if any(edits.instructions) or edits.outlets or edits.instruction_replacements:
            self._write_instructions(fields, lambda content: self._edit_instructions(content, edits))
        if edits.output_limit is not None:
            self._write_output_limit(fields, edits.output_limit)
        if edits.model is not None and self.format.model_key in self.fields:
            fields[self.format.model_key] = edits.model
        return fields

    def add_cache_breakpoints(self, fields: Json, plan: CachePlan) -> Json:
        """Return the edited `fields` with the breakpoints of `plan`, if the model needs them and has none."""
        return fields

    def parse_edited_prompt(self, edited_fields: Json, edits: Edits) -> Prompt:
        """Return the prompt of `edited_fields`, the result of `apply_edits(edits)`. Unchanged messages are reused."""
        if edits.messages is None and edits.tools is None:
            return self.prompt
        raw_messages = self.raw_messages
        messages = self.prompt.messages
        entries = range(len(raw_messages)) if edits.messages is None else edits.messages
        messages_by_id = {id(raw_messages[index]): messages[index] for index in entries if type(index) is int}
        return self.format.parse_request(edited_fields, self.model, create_reusing_parser(messages_by_id)).prompt

    @abstractmethod
    def _write_output_limit(self, fields: Json, output_limit: int) -> None: ...

    @abstractmethod
    def _write_tools(self, fields: Json, tools: Mapping[int, Tool]) -> None: ...

    @abstractmethod
    def _write_instructions(self, fields: Json, edit_content: Callable[[Any], Any]) -> None:
        """Replace the instructions (a string, a list of blocks or None) with the result of `edit_content`."""

    def _accepts_added_function(self) -> bool:
        return True

    def _append_tool(self, fields: Json, definition: Json) -> None:
        fields["tools"] = [*(self.fields.get("tools") or ()), definition]

    def _replace_media(self, message: Json, markers: Markers) -> Json:
        """Return a copy of the user or tool `message` with `markers` applied, if the format can replace attachments."""
        return message

    def _is_leading_block(self, block: Json) -> bool:
        """Return whether `block` must precede all text in its message."""
        return False

    def _parse_attachment(self, block: Json) -> Attachment | None:
        """Return the content of `block` if it is a file, a document or a search result."""
        return None

    def _write_attachment(self, block: Json, text: str) -> Json:
        """Return the block that has `text` in place of the content of `block`, which `_parse_attachment` accepts."""
        attachment = self._parse_attachment(block)
        return self.format.build_text_block(quote_attachment(attachment.title if attachment else "", text))

    def _replace_message_texts(self, message: Json, replacements: Mapping[str, str]) -> Json:
        """Return `message` with each text of its parts that is a key of `replacements` replaced."""
        edited: Json = replace_texts(message, replacements, self.text_keys, self.object_keys)
        return edited

    def _mark_cache_prefix(self, messages: list[Json], end: int) -> None:  # noqa: B027
        """Mark `messages[:end]` as cacheable, if the provider needs a marker."""

    def _scale_thinking_budget(self, output_limit: int) -> int | None:
        """Return the thinking budget that keeps its share of a new `output_limit`, or None to leave it unchanged."""
        thinking_budget = self.prompt.thinking_budget or 0
        if thinking_budget <= 0:
            return None
        if self.prompt.output_limit:
            return min(thinking_budget * output_limit // self.prompt.output_limit, output_limit - 1)
        return output_limit // 2 if thinking_budget >= output_limit else None

    def _edit_instructions(self, content: Any, edits: Edits) -> Any:
        content = replace_texts(content, edits.instruction_replacements, self.text_keys, self.object_keys)
        if self.prompt.instructions:  # Otherwise `content` is that of a system message, whose outlets are filled.
            content = fill_outlets(content, edits.outlets)
        return self._surround_content(content, *edits.instructions)

    def _build_edited_messages(self, edits: Edits, entries: Sequence[int | NewMessage]) -> list[Json]:
        originals = list(self.raw_messages)
        for index, texts in edits.attachment_texts.items():
            blocks = replace_block_texts(originals[index][self.content_key], texts, self._write_attachment)
            originals[index] = {**originals[index], self.content_key: blocks}
        for index, replacements in edits.text_replacements.items():
            originals[index] = self._replace_message_texts(originals[index], replacements)
        for index, message in enumerate(self.prompt.messages if edits.outlets else ()):
            if message.role == "system" and self.content_key in originals[index]:
                content = fill_outlets(originals[index][self.content_key], edits.outlets)
                originals[index] = {**originals[index], self.content_key: content}
        for index in edits.text_before.keys() | edits.text_after.keys():
            content = originals[index].get(self.content_key)
            content = self._surround_content(content, edits.text_before.get(index, ""), edits.text_after.get(index, ""))
            originals[index] = {**originals[index], self.content_key: content}
        build_message = self.format.build_message
        messages = [originals[entry] if isinstance(entry, int) else build_message(*entry) for entry in entries]
        if edits.first_volatile_index is not None:
            self._mark_cache_prefix(messages, entries.index(edits.first_volatile_index))
        return messages

    def _surround_content(self, content: Any, text_before: str, text_after: str) -> Any:
        return surround_content(content, text_before, text_after, self.format.build_text_block, self._is_leading_block)
