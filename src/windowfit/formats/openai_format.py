"""The part of the `WireFormat` that Chat Completions and Responses share."""

from collections.abc import Mapping
from typing import ClassVar

from windowfit.formats.base import WireFormat
from windowfit.formats.http_protocol import MIN_SERVER_ERROR_STATUS
from windowfit.formats.json_fields import Json

AZURE_DEPLOYMENT_PATTERN = r"(?:/deployments/(?P<model>[^/]+))?"
SCHEMA_NAME = "reply"


class OpenAIFormat(WireFormat):
    rejection_patterns: ClassVar[Mapping[str, bytes]] = {"prompt_cache_breakpoint": rb"prompt_cache_breakpoint"}

    def build_error_body(self, status: int, code: str, message: str) -> Json:
        error_type = "invalid_request_error" if status < MIN_SERVER_ERROR_STATUS else "server_error"
        if code == "quota_exceeded":
            error_type = code = "insufficient_quota"  # OpenAI's own name for a spent quota.
        return {"error": {"message": message, "type": error_type, "param": None, "code": code}}
