"""Anthropic Messages, on Anthropic's API, Bedrock and Vertex."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, ClassVar

from windowfit.formats.anthropic import thinking
from windowfit.formats.anthropic.detection import is_anthropic_body
from windowfit.formats.base import ParsedRequest, WireFormat
from windowfit.formats.http_protocol import MIN_SERVER_ERROR_STATUS
from windowfit.formats.json_fields import Json
from windowfit.formats.shared_fields import CACHE_CONTROL_REJECTION

if TYPE_CHECKING:
    from windowfit.formats.citations import CitationSyntax
    from windowfit.formats.framing import Framing
    from windowfit.formats.hidden_calls import ResponseFilter, StepWriter
    from windowfit.formats.response import ResponseEncoder, ResponseParser

_API_VERSION = "2023-06-01"


class AnthropicFormat(WireFormat):
    name = "anthropic"
    messages_key = "messages"
    route_patterns = (
        r"/v1/messages$",
        r"^(?>.*?/model/)(?P<model>(?>.*?anthropic\.).+)/invoke(?P<stream>-with-response-stream)?$",
        r"/anthropic/models/(?!count-tokens)(?P<model>[^/]+):(?:r|(?P<stream>streamR))awPredict$",
    )
    request_path = "/messages"
    is_version_in_base_url = False
    non_streaming_suffixes: ClassVar[Mapping[str, str]] = {
        ":streamRawPredict": ":rawPredict",
        "/invoke-with-response-stream": "/invoke",
    }
    model_prefixes = ("claude",)
    requires_output_limit = True
    requires_system_between_turns = True
    bills_cache_writes = True
    rejection_patterns: ClassVar[Mapping[str, bytes]] = {"cache_control": CACHE_CONTROL_REJECTION}
    telemetry_provider = "anthropic"

    def matches_body(self, fields: Json, model: str) -> bool:
        return "messages" in fields and is_anthropic_body(fields, model)

    def load_request_class(self) -> type[ParsedRequest]:
        from windowfit.formats.anthropic.request import AnthropicRequest

        return AnthropicRequest

    def create_response_parser(self, output_limit: int | None = None) -> ResponseParser:
        from windowfit.formats.anthropic.response import AnthropicResponseParser

        return AnthropicResponseParser(output_limit)

    def create_response_encoder(self, request_fields: Json, model: str | None) -> ResponseEncoder:
        from windowfit.formats.anthropic.response import AnthropicResponseEncoder

        return AnthropicResponseEncoder(request_fields, model)

    def load_response_filter_class(self) -> type[ResponseFilter]:
        from windowfit.formats.anthropic.hidden_calls import AnthropicResponseFilter

        return AnthropicResponseFilter

    def create_step_writer(self) -> StepWriter:
        from windowfit.formats.anthropic.hidden_calls import AnthropicStepWriter

        return AnthropicStepWriter()

    def create_citation_syntax(self) -> CitationSyntax:
        from windowfit.formats.anthropic.citations import AnthropicCitationSyntax

        return AnthropicCitationSyntax()

    def build_function_tool(self, name: str, description: str, parameters: Json) -> Json:
        return {"name": name, "description": description, "input_schema": parameters}

    def build_schema_fields(self, schema: Json) -> Json:
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def build_request_headers(self, api_key: str) -> dict[str, str]:
        headers = {"anthropic-version": _API_VERSION}
        if api_key:
            headers["x-api-key"] = api_key
        return headers

    def create_stream_framing(self, target: str) -> Framing:
        from windowfit.formats.framing import AwsEventStream

        return AwsEventStream() if "invoke-with-response-stream" in target else self.create_sse_framing()

    def build_error_body(self, status: int, code: str, message: str) -> Json:
        error_type = "invalid_request_error" if status < MIN_SERVER_ERROR_STATUS else "api_error"
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            error_type = "rate_limit_error"
        return {"type": "error", "error": {"type": error_type, "message": message}}

    def enable_reasoning_drop(self, fields: Json, headers: dict[str, str]) -> tuple[Json, dict[str, str]]:
        return thinking.enable_drop_block(fields, headers)

    def is_reasoning_mismatch(self, status: int, response_body: bytes) -> bool:
        return thinking.is_prefix_mismatch(status, response_body)

    def is_reasoning_drop_unsupported(self, status: int, response_body: bytes) -> bool:
        return thinking.is_drop_block_unsupported(status, response_body)
