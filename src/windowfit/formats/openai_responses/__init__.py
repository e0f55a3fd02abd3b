"""OpenAI Responses."""

from typing import TYPE_CHECKING

from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import Json
from windowfit.formats.openai_format import AZURE_DEPLOYMENT_PATTERN, SCHEMA_NAME, OpenAIFormat
from windowfit.messages import Role

if TYPE_CHECKING:
    from windowfit.formats.hidden_calls import ResponseFilter, StepWriter
    from windowfit.formats.response import ResponseEncoder, ResponseParser


class ResponsesFormat(OpenAIFormat):
    name = "openai-responses"
    messages_key = "input"
    route_patterns = (AZURE_DEPLOYMENT_PATTERN + r"/responses$",)
    request_path = "/responses"
    previous_response_key = "previous_response_id"
    requires_messages = False  # All the input may be stored on the server.

    def matches_body(self, fields: Json, model: str) -> bool:
        has_input = any(key in fields for key in ("input", "previous_response_id", "conversation"))
        return has_input or isinstance(fields.get("prompt"), dict)

    def load_request_class(self) -> type[ParsedRequest]:
        from windowfit.formats.openai_responses.request import ResponsesRequest

        return ResponsesRequest

    def create_response_parser(self, output_limit: int | None = None) -> ResponseParser:
        from windowfit.formats.openai_responses.response import ResponsesResponseParser

        return ResponsesResponseParser(output_limit)

    def create_response_encoder(self, request_fields: Json, model: str | None) -> ResponseEncoder:
        from windowfit.formats.openai_responses.response import ResponsesResponseEncoder

        return ResponsesResponseEncoder(request_fields, model)

    def load_response_filter_class(self) -> type[ResponseFilter]:
        from windowfit.formats.openai_responses.hidden_calls import ResponsesResponseFilter

        return ResponsesResponseFilter

    def create_step_writer(self) -> StepWriter:
        from windowfit.formats.openai_responses.hidden_calls import ResponsesStepWriter

        return ResponsesStepWriter()

    def build_text_block(self, text: str) -> Json:
        return {"type": "input_text", "text": text}

    def build_message(self, role: Role, text: str) -> Json:
        message = super().build_message(role, text)
        # `type` is optional, but llama.cpp rejects an assistant message without it.
        return {"type": "message", **message} if role == "assistant" else message

    def build_function_tool(self, name: str, description: str, parameters: Json) -> Json:
        # The default is strict, which makes every parameter required.
        return {"type": "function", "name": name, "description": description, "parameters": parameters, "strict": False}

    def build_schema_fields(self, schema: Json) -> Json:
        return {"text": {"format": {"type": "json_schema", "name": SCHEMA_NAME, "schema": schema}}}

    def find_unpaired_reasoning(self, fields: Json, response_body: bytes) -> frozenset[str]:
        from windowfit.formats.openai_responses.hidden_calls import find_unpaired_reasoning

        return find_unpaired_reasoning(fields, response_body)

    def remove_reasoning_items(self, fields: Json, item_ids: frozenset[str]) -> Json:
        return fields | {"input": [item for item in fields["input"] if item.get("id") not in item_ids]}

    def build_error_event(self, status: int, code: str, message: str) -> Json:
        body = self.build_error_body(status, code, message)
        # The event has its fields at the top level, but OpenAI's SDK only raises if there is an `error` key.
        return {**body["error"], **body, "type": "error"}
