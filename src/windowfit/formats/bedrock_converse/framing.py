"""The frames of ConverseStream. A frame's headers name its type, and its payload is plain JSON."""

from collections.abc import Mapping

from windowfit.formats.framing import AwsEventStream
from windowfit.formats.json_fields import Json


class ConverseEventStream(AwsEventStream):
    """An event has the form that boto3 gives it, such as `{"messageStop": {...}}`. An error is `{"error": {...}}`."""

    def _decode_event(self, headers: Mapping[str, str], payload: Json) -> Json | None:
        if headers.get(":message-type") == "event":
            return {headers.get(":event-type", ""): payload}
        return {"error": {"message": headers.get(":error-message", "")} | payload}

    def encode_event(self, event: Json, is_first: bool) -> bytes:
        [(event_type, payload)] = event.items()
        return self._encode_frame("event", event_type, payload)

    def encode_error(self, event: Json, is_first: bool) -> bytes:
        payload = dict(event)
        error_type = payload.pop("__type")
        return self._encode_frame("exception", error_type[0].lower() + error_type[1:], payload)
