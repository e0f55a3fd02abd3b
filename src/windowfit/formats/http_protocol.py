"""The part of a `WireFormat` that only live calls need, and that works on unparsed bodies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from windowfit.formats.json_fields import Json, omit_fields

if TYPE_CHECKING:
    from windowfit.formats.framing import Framing
    from windowfit.formats.hidden_calls import ResponseFilter, StepWriter
    from windowfit.formats.response import ResponseEncoder, ResponseParser

MIN_SERVER_ERROR_STATUS = 500


class HttpProtocol(ABC):
    """The URL paths, headers, streams, responses and errors of a provider API. Instances have no state."""

    route_patterns: ClassVar[tuple[str, ...]]
    """Regular expressions for the end of a URL path, with the optional groups `model` and `stream`."""
    request_path: ClassVar[str]
    """The path of a non-streaming request, after `version_path`. `{model}` stands for the model."""
    version_path: ClassVar[str] = "/v1"
    is_version_in_base_url: ClassVar[bool] = True
    """Whether the provider's SDK expects the API version in its base URL."""
    non_streaming_suffixes: ClassVar[Mapping[str, str]] = {}
    """A mapping from the suffix of a streaming path to that of its non-streaming counterpart."""
    rejection_patterns: ClassVar[Mapping[str, bytes]] = {}
    """For each optional field that windowfit may add, a pattern for the error of a server that rejects it."""
    previous_response_key: ClassVar[str | None] = None
    """The request field that takes a `ResponseParser.response_id`."""
    token_count_key: ClassVar[str] = "input_tokens"
    """The field that holds the result in the response to `ParsedRequest.build_count_request`."""
    telemetry_provider: ClassVar[str] = "openai"
    """The OpenTelemetry attribute `gen_ai.provider.name`."""
    telemetry_operation: ClassVar[str] = "chat"
    """The OpenTelemetry attribute `gen_ai.operation.name`."""

    # Request bodies

    def is_generation_request(self, fields: Json) -> bool:
        """Return False if the body `fields` makes the server generate nothing, so that there is nothing to fit."""
        return True

    def is_stream_requested(self, fields: Json) -> bool:
        """Return whether the body `fields` requests a stream."""
        return fields.get("stream") is True

    def disable_streaming(self, fields: Json) -> Json:
        """Return a copy of the body `fields` that requests no stream."""
        return omit_fields(fields, "stream", "stream_options")

    def normalize_http_body(self, fields: Json) -> Json:
        """Return the body `fields` of an HTTP request in a form that cannot be taken for the arguments of an SDK."""
        return fields

    def request_stream_usage(self, fields: Json) -> Json:
        """Return a copy of the body `fields` whose stream reports usage, or `fields` itself if no change is needed."""
        return fields

    def is_usage_event(self, event: Json) -> bool:
        """Return whether `event` is the one that `request_stream_usage` adds to a stream."""
        return False

    def replace_rejected_field(self, fields: Json, name: str) -> Json:
        """Return the body `fields` with the alternative to `name`, a key of `rejection_patterns`, if there is one."""
        return fields

    # URLs and headers

    def build_request_path(self, base_path: str, model: str | None) -> str:
        """Return the path of a non-streaming request under `base_path`, which has no trailing slash."""
        from urllib.parse import quote

        _, _, last_segment = base_path.rpartition("/")
        has_version = bool(base_path) if self.is_version_in_base_url else last_segment.startswith("v1")
        if not has_version:
            base_path += self.version_path
        return base_path + self.request_path.format(model=quote((model or "").removeprefix("models/"), safe=""))

    def build_request_headers(self, api_key: str) -> dict[str, str]:
        """Return the version and authentication headers of a request. `api_key` may be empty."""
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    def build_non_streaming_target(self, target: str) -> str:
        """Return `target` without the path suffix and the query parameter that request a stream."""
        path, _, query = target.partition("?")
        for streaming_suffix, suffix in self.non_streaming_suffixes.items():
            if path.endswith(streaming_suffix):
                path = path.removesuffix(streaming_suffix) + suffix
        # Vertex accepts this parameter for the models of every provider.
        query = "&".join(parameter for parameter in query.split("&") if parameter != "alt=sse")
        return f"{path}?{query}" if query else path

    # Responses

    @abstractmethod
    def create_response_parser(self, output_limit: int | None = None) -> ResponseParser:
        """Return a parser for the response to a request that has this `output_limit`."""

    @abstractmethod
    def create_response_encoder(self, request_fields: Json, model: str | None) -> ResponseEncoder:
        """Return an encoder for the response to the request whose body is `request_fields`."""

    @abstractmethod
    def load_response_filter_class(self) -> type[ResponseFilter]: ...

    @abstractmethod
    def create_step_writer(self) -> StepWriter: ...

    def create_stream_framing(self, target: str) -> Framing:
        """Return the framing that a client expects when it requests a stream from `target`."""
        return self.create_sse_framing()

    def create_sse_framing(self) -> Framing:
        from windowfit.formats.framing import ServerSentEvents

        return ServerSentEvents()

    def detect_stream_framing(self, content_type: str, is_stream_requested: bool) -> Framing | None:
        """Return the framing of a successful response, or None if it is no stream. `content_type` is lowercase."""
        from windowfit.formats.framing import AwsEventStream, ServerSentEvents

        if AwsEventStream.content_type in content_type:
            return AwsEventStream()
        if ServerSentEvents.content_type in content_type or (is_stream_requested and "json" not in content_type):
            return self.create_sse_framing()
        return None

    @abstractmethod
    def build_error_body(self, status: int, code: str, message: str) -> Json:
        """Return the body of an error response, as the provider's SDK expects it."""

    def build_error_event(self, status: int, code: str, message: str) -> Json:
        """Return the event that reports an error inside a stream."""
        return self.build_error_body(status, code, message)

    # Bound reasoning: reasoning blocks that are only valid while everything before them is unchanged.

    def enable_reasoning_drop(self, fields: Json, headers: dict[str, str]) -> tuple[Json, dict[str, str]]:
        """Return `fields` and `headers` changed so that the provider drops the reasoning that an edit invalidated.

        Call this only if `ParsedRequest.can_provider_drop_reasoning` is true.
        """
        return fields, headers

    def is_reasoning_mismatch(self, status: int, response_body: bytes) -> bool:
        """Return whether an error response rejects reasoning because the messages before it have changed."""
        return False

    def find_unpaired_reasoning(self, fields: Json, response_body: bytes) -> frozenset[str]:
        """If an error rejects a reasoning item of the body `fields` for lack of its call, return the ids to remove."""
        return frozenset()

    def remove_reasoning_items(self, fields: Json, item_ids: frozenset[str]) -> Json:
        """Return the body `fields` without the items of `find_unpaired_reasoning`."""
        return fields

    def is_reasoning_drop_unsupported(self, status: int, response_body: bytes) -> bool:
        """Return whether an error response rejects the fields or headers that `enable_reasoning_drop` adds."""
        return False
