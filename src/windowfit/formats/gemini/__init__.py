"""Gemini generateContent, on the Gemini API and on Vertex."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING, ClassVar

from windowfit.formats.base import ParsedRequest, WireFormat
from windowfit.formats.http_protocol import MIN_SERVER_ERROR_STATUS
from windowfit.formats.json_fields import Json
from windowfit.messages import Role

if TYPE_CHECKING:
    from windowfit.formats.framing import Framing
    from windowfit.formats.hidden_calls import ResponseFilter, StepWriter
    from windowfit.formats.response import ResponseEncoder, ResponseParser


class GeminiFormat(WireFormat):
    name = "gemini"
    messages_key = "contents"
    route_patterns = (r"/(?P<model>[^/]+):(?:g|(?P<stream>streamG))enerateContent$",)
    request_path = "/models/{model}:generateContent"
    version_path = "/v1beta"
    is_version_in_base_url = False
    non_streaming_suffixes: ClassVar[Mapping[str, str]] = {":streamGenerateContent": ":generateContent"}
    model_prefixes = ("gemini",)
    has_model_field = False
    token_count_key = "totalTokens"
    telemetry_provider = "gcp.gen_ai"
    telemetry_operation = "generate_content"

    def matches_body(self, fields: Json, model: str) -> bool:
        return "contents" in fields

    def load_request_class(self) -> type[ParsedRequest]:
        from windowfit.formats.gemini.request import GeminiRequest

        return GeminiRequest

    def create_response_parser(self, output_limit: int | None = None) -> ResponseParser:
        from windowfit.formats.gemini.response import GeminiResponseParser

        return GeminiResponseParser(output_limit)

    def create_response_encoder(self, request_fields: Json, model: str | None) -> ResponseEncoder:
        from windowfit.formats.gemini.response import GeminiResponseEncoder

        return GeminiResponseEncoder(request_fields, model)

    def load_response_filter_class(self) -> type[ResponseFilter]:
        from windowfit.formats.gemini.hidden_calls import GeminiResponseFilter

        return GeminiResponseFilter

    def create_step_writer(self) -> StepWriter:
        from windowfit.formats.gemini.hidden_calls import GeminiStepWriter

        return GeminiStepWriter()

    def normalize_http_body(self, fields: Json) -> Json:
        # With `model` and without `generationConfig`, the body would be parsed as the arguments of the SDK.
        if "model" in fields and "generationConfig" not in fields and "generation_config" not in fields:
            return fields | {"generationConfig": {}}
        return fields

    def build_text_block(self, text: str) -> Json:
        return {"text": text}

    def build_message(self, role: Role, text: str) -> Json:
        return {"role": "model" if role == "assistant" else "user", "parts": [self.build_text_block(text)]}

    def build_function_tool(self, name: str, description: str, parameters: Json) -> Json:
        return {"name": name, "description": description, "parametersJsonSchema": parameters}

    def build_schema_fields(self, schema: Json) -> Json:
        return {"generationConfig": {"responseMimeType": "application/json", "responseJsonSchema": schema}}

    def build_request_headers(self, api_key: str) -> dict[str, str]:
        return {"x-goog-api-key": api_key} if api_key else {}

    def create_stream_framing(self, target: str) -> Framing:
        from windowfit.formats.framing import JsonArray

        return self.create_sse_framing() if "alt=sse" in target else JsonArray()

    def detect_stream_framing(self, content_type: str, is_stream_requested: bool) -> Framing | None:
        from windowfit.formats.framing import JsonArray

        framing = super().detect_stream_framing(content_type, is_stream_requested)
        return JsonArray() if framing is None and is_stream_requested else framing

    def build_error_body(self, status: int, code: str, message: str) -> Json:
        status_name = "INVALID_ARGUMENT" if status < MIN_SERVER_ERROR_STATUS else "UNAVAILABLE"
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            status_name = "RESOURCE_EXHAUSTED"
        return {"error": {"code": status, "message": message, "status": status_name}}
