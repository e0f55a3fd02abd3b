"""Amazon Bedrock's Converse and ConverseStream."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, ClassVar

from windowfit.formats.anthropic import thinking
from windowfit.formats.base import ParsedRequest, WireFormat
from windowfit.formats.http_protocol import MIN_SERVER_ERROR_STATUS
from windowfit.formats.json_fields import Json, encode_compact, omit_fields
from windowfit.messages import Role

if TYPE_CHECKING:
    from windowfit.formats.citations import CitationSyntax
    from windowfit.formats.framing import Framing
    from windowfit.formats.hidden_calls import ResponseFilter, StepWriter
    from windowfit.formats.response import ResponseEncoder, ResponseParser

_CONVERSE_KEYS = frozenset(
    {"modelId", "inferenceConfig", "toolConfig", "additionalModelRequestFields", "guardrailConfig", "outputConfig"}
)


class ConverseFormat(WireFormat):
    name = "bedrock-converse"
    messages_key = "messages"
    route_patterns = (r"^(?>.*?/model/)(?P<model>.+)/converse(?P<stream>-stream)?$",)
    request_path = "/model/{model}/converse"
    version_path = ""
    non_streaming_suffixes: ClassVar[Mapping[str, str]] = {"/converse-stream": "/converse"}
    has_model_field = False
    model_key = "modelId"
    requires_system_between_turns = True
    bills_cache_writes = True
    rejection_patterns: ClassVar[Mapping[str, bytes]] = {"cachePoint": rb"(?i)cache ?point|prompt caching"}
    token_count_key = "inputTokens"
    telemetry_provider = "aws.bedrock"

    def matches_body(self, fields: Json, model: str) -> bool:
        match fields:
            case {"messages": _} if not _CONVERSE_KEYS.isdisjoint(fields):
                return True
            case {"messages": [{"content": [dict(first_block), *_]}, *_]}:
                return "type" not in first_block and "model" not in fields
        return False

    def load_request_class(self) -> type[ParsedRequest]:
        from windowfit.formats.bedrock_converse.request import ConverseRequest

        return ConverseRequest

    def create_response_parser(self, output_limit: int | None = None) -> ResponseParser:
        from windowfit.formats.bedrock_converse.response import ConverseResponseParser

        return ConverseResponseParser(output_limit)

    def create_response_encoder(self, request_fields: Json, model: str | None) -> ResponseEncoder:
        from windowfit.formats.bedrock_converse.response import ConverseResponseEncoder

        return ConverseResponseEncoder(request_fields, model)

    def load_response_filter_class(self) -> type[ResponseFilter]:
        from windowfit.formats.bedrock_converse.hidden_calls import ConverseResponseFilter

        return ConverseResponseFilter

    def create_step_writer(self) -> StepWriter:
        from windowfit.formats.bedrock_converse.hidden_calls import ConverseStepWriter

        return ConverseStepWriter()

    def create_citation_syntax(self) -> CitationSyntax:
        from windowfit.formats.bedrock_converse.citations import ConverseCitationSyntax

        return ConverseCitationSyntax()

    def build_text_block(self, text: str) -> Json:
        return {"text": text}

    def build_message(self, role: Role, text: str) -> Json:
        return {"role": role, "content": [self.build_text_block(text)]}

    def build_function_tool(self, name: str, description: str, parameters: Json) -> Json:
        return {"toolSpec": {"name": name, "description": description, "inputSchema": {"json": parameters}}}

    def build_schema_fields(self, schema: Json) -> Json:
        structure = {"jsonSchema": {"name": "response", "schema": encode_compact(schema)}}
        return {"outputConfig": {"textFormat": {"type": "json_schema", "structure": structure}}}

    def is_stream_requested(self, fields: Json) -> bool:
        return False  # Only the path requests a stream.

    def disable_streaming(self, fields: Json) -> Json:
        guardrail = fields.get("guardrailConfig")
        if not isinstance(guardrail, dict):
            return dict(fields)
        guardrail = omit_fields(guardrail, "streamProcessingMode")
        return fields | {"guardrailConfig": guardrail}

    def create_stream_framing(self, target: str) -> Framing:
        from windowfit.formats.bedrock_converse.framing import ConverseEventStream

        return ConverseEventStream()

    def detect_stream_framing(self, content_type: str, is_stream_requested: bool) -> Framing | None:
        from windowfit.formats.bedrock_converse.framing import ConverseEventStream

        return ConverseEventStream() if ConverseEventStream.content_type in content_type else None

    def build_error_body(self, status: int, code: str, message: str) -> Json:
        error_type = "ValidationException" if status < MIN_SERVER_ERROR_STATUS else "ServiceUnavailableException"
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            error_type = "ThrottlingException"
        return {"__type": error_type, "message": message}

    def is_reasoning_mismatch(self, status: int, response_body: bytes) -> bool:
        return thinking.is_prefix_mismatch(status, response_body)
