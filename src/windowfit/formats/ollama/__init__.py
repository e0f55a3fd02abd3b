"""Ollama's own chat API, `/api/chat`."""

from typing import TYPE_CHECKING

from windowfit.formats.base import ParsedRequest, WireFormat
from windowfit.formats.json_fields import Json

if TYPE_CHECKING:
    from windowfit.formats.framing import Framing
    from windowfit.formats.hidden_calls import ResponseFilter, StepWriter
    from windowfit.formats.response import ResponseEncoder, ResponseParser

_OLLAMA_KEYS = frozenset({"options", "keep_alive", "think", "format"})
# Ollama's other endpoints ignore `_OLLAMA_KEYS`, so a request to one of them can have both kinds.
_OTHER_FORMAT_KEYS = frozenset({"max_tokens", "max_completion_tokens", "response_format", "stream_options", "system"})


class OllamaFormat(WireFormat):
    name = "ollama"
    messages_key = "messages"
    route_patterns = (r"/api/chat$",)
    request_path = "/api/chat"
    version_path = ""
    telemetry_provider = "ollama"

    def matches_body(self, fields: Json, model: str) -> bool:
        return "messages" in fields and not _OLLAMA_KEYS.isdisjoint(fields) and _OTHER_FORMAT_KEYS.isdisjoint(fields)

    def load_request_class(self) -> type[ParsedRequest]:
        from windowfit.formats.ollama.request import OllamaRequest

        return OllamaRequest

    def create_response_parser(self, output_limit: int | None = None) -> ResponseParser:
        from windowfit.formats.ollama.response import OllamaResponseParser

        return OllamaResponseParser(output_limit)

    def create_response_encoder(self, request_fields: Json, model: str | None) -> ResponseEncoder:
        from windowfit.formats.ollama.response import OllamaResponseEncoder

        return OllamaResponseEncoder(request_fields, model)

    def load_response_filter_class(self) -> type[ResponseFilter]:
        from windowfit.formats.ollama.hidden_calls import OllamaResponseFilter

        return OllamaResponseFilter

    def create_step_writer(self) -> StepWriter:
        from windowfit.formats.ollama.hidden_calls import OllamaStepWriter

        return OllamaStepWriter()

    def build_schema_fields(self, schema: Json) -> Json:
        return {"format": schema}

    def is_generation_request(self, fields: Json) -> bool:
        return bool(fields.get("messages"))  # Without messages, the request only loads or unloads the model.

    def is_stream_requested(self, fields: Json) -> bool:
        return fields.get("stream") is not False

    def disable_streaming(self, fields: Json) -> Json:
        return fields | {"stream": False}

    def create_stream_framing(self, target: str) -> Framing:
        from windowfit.formats.framing import JsonLines

        return JsonLines()

    def detect_stream_framing(self, content_type: str, is_stream_requested: bool) -> Framing | None:
        from windowfit.formats.framing import JsonLines

        # Ollama's cloud service labels its streams `application/json`.
        return JsonLines() if is_stream_requested or JsonLines.content_type in content_type else None

    def build_error_body(self, status: int, code: str, message: str) -> Json:
        return {"error": message}
