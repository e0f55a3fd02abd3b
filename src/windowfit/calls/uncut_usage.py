"""Reports the size of the client's own request as the input in its response.

A client that compacts its history when usage nears a limit would otherwise never do so. Only the bytes for the client
change: the ledger and the record have already read the provider's usage.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial

from windowfit.calls.context import CallContext
from windowfit.calls.frame_reader import FrameReader
from windowfit.calls.http import ResponseHead
from windowfit.calls.response_writer import CallFlow, StreamHead
from windowfit.counting import get_token_counter
from windowfit.flow import read_next_output
from windowfit.formats.base import ParsedRequest
from windowfit.formats.framing import Frame, Framing
from windowfit.formats.json_fields import Json, encode_json, parse_json_object
from windowfit.formats.response import MALFORMED_RESPONSE_ERRORS, Usage


def report_uncut_usage(context: CallContext, request: ParsedRequest, response_flow: CallFlow[None]) -> CallFlow[None]:
    """Yield the response of `response_flow`, with the count of `request` as its input if `request` was cut."""
    fitted = context.recorder.fitted
    is_cut = fitted and fitted.report.is_input_cut
    if not is_cut or request.prompt.server_input_fields:  # Only the provider knows the size of input that it stores.
        return (yield from response_flow)
    with closing(response_flow):
        counter = get_token_counter(request.model, request.api, context.budget.tokenizer)
        size = yield from context.run_computation(partial(counter.count_prompt, request.prompt))
        rewriter = _UsageRewriter(request, size.tokens)
        head: ResponseHead = yield from read_next_output(response_flow)
        if not isinstance(head, StreamHead):
            yield replace(head, body=rewriter.rewrite_body(head.body or b""))
            yield from response_flow
            return None
        yield head
        reader = FrameReader(response_flow, request.format, head)
        while frames := (yield from reader.read_frames()):
            yield rewriter.rewrite_frames(frames, head.framing)
    return None


class _UsageRewriter:
    """Replaces the input tokens in one response. Whatever has no usage, or is malformed, keeps its bytes."""

    def __init__(self, request: ParsedRequest, uncut_tokens: int) -> None:
        self._parser = request.format.create_response_parser()
        self._encoder = request.format.create_response_encoder(request.fields, request.model)
        self._uncut_tokens = uncut_tokens
        self._has_sent_event = False

    def rewrite_body(self, body: bytes) -> bytes:
        fields = parse_json_object(body)
        if not fields:
            return body
        self._parser.parse_body(fields)
        new_fields = self._replace_usage(fields)
        return body if new_fields == fields else encode_json(new_fields)

    def rewrite_frames(self, frames: list[Frame], framing: Framing) -> bytes:
        chunks = []
        for frame in frames:
            chunk = frame.raw
            if frame.event:
                self._parser.parse_event(frame.event)
                event = self._replace_usage(frame.event)
                if event != frame.event:
                    chunk = framing.encode_event(event, is_first=not self._has_sent_event)
                self._has_sent_event = True
            chunks.append(chunk)
        return b"".join(chunks)

    def _replace_usage(self, event: Json) -> Json:
        if not self._parser.usage:
            return event
        try:
            return self._encoder.replace_usage(event, _resize_input(self._parser.usage, self._uncut_tokens))
        except MALFORMED_RESPONSE_ERRORS:
            return event


def _resize_input(usage: Usage, input_tokens: int) -> Usage:
    """Return `usage` with `input_tokens`. If the provider caches, the difference counts as read from its cache."""
    cached_tokens = 0
    if usage.has_cache_tokens:
        cached_tokens = max(usage.cached_tokens + input_tokens - usage.input_tokens, 0)
    cache_write_tokens = min(usage.cache_write_tokens, input_tokens - cached_tokens)
    return replace(usage, input_tokens=input_tokens, cached_tokens=cached_tokens, cache_write_tokens=cache_write_tokens)
