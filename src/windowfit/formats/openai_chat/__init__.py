"""OpenAI Chat Completions, which many other servers also implement."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import Json, omit_fields
from windowfit.formats.openai_format import AZURE_DEPLOYMENT_PATTERN, SCHEMA_NAME, OpenAIFormat
from windowfit.formats.shared_fields import CACHE_CONTROL_REJECTION
from windowfit.messages import DEFAULT_API

if TYPE_CHECKING:
    from windowfit.formats.framing import Framing
    from windowfit.formats.hidden_calls import ResponseFilter, StepWriter
    from windowfit.formats.response import ResponseEncoder, ResponseParser


class ChatFormat(OpenAIFormat):
    name = DEFAULT_API
    messages_key = "messages"
    route_patterns = (AZURE_DEPLOYMENT_PATTERN + r"/chat/completions$",)
    request_path = "/chat/completions"
    rejection_patterns: ClassVar[Mapping[str, bytes]] = {
        **OpenAIFormat.rejection_patterns,
        "cache_control": CACHE_CONTROL_REJECTION,
        "include_usage": rb"stream_options|include_usage",
        "max_tokens": rb"(?i)(?:unsupported|not supported).{0,200}max_completion_tokens",
    }

    def matches_body(self, fields: Json, model: str) -> bool:
        return "messages" in fields

    def load_request_class(self) -> type[ParsedRequest]:
        from windowfit.formats.openai_chat.request import ChatRequest

        return ChatRequest

    def create_response_parser(self, output_limit: int | None = None) -> ResponseParser:
        from windowfit.formats.openai_chat.response import ChatResponseParser

        return ChatResponseParser(output_limit)

    def create_response_encoder(self, request_fields: Json, model: str | None) -> ResponseEncoder:
        from windowfit.formats.openai_chat.response import ChatResponseEncoder

        return ChatResponseEncoder(request_fields, model)

    def load_response_filter_class(self) -> type[ResponseFilter]:
        from windowfit.formats.openai_chat.hidden_calls import ChatResponseFilter

        return ChatResponseFilter

    def create_step_writer(self) -> StepWriter:
        from windowfit.formats.openai_chat.hidden_calls import ChatStepWriter

        return ChatStepWriter()

    def build_schema_fields(self, schema: Json) -> Json:
        return {"response_format": {"type": "json_schema", "json_schema": {"name": SCHEMA_NAME, "schema": schema}}}

    def request_stream_usage(self, fields: Json) -> Json:
        options = fields.get("stream_options") or {}
        if not self.is_stream_requested(fields) or not isinstance(options, dict) or options.get("include_usage"):
            return fields
        return fields | {"stream_options": options | {"include_usage": True}}

    def is_usage_event(self, event: Json) -> bool:
        return bool(event.get("usage")) and not event.get("choices") and not event.get("error")

    def replace_rejected_field(self, fields: Json, name: str) -> Json:
        if name != "max_tokens" or not isinstance(fields.get(name), int):
            return fields
        other_fields = omit_fields(fields, name)
        return other_fields | {"max_completion_tokens": fields.get("max_completion_tokens") or fields[name]}

    def create_sse_framing(self) -> Framing:
        from windowfit.formats.framing import ServerSentEvents

        return ServerSentEvents(terminator=b"data: [DONE]\n\n")
