"""Rewrites the citations in the response of a round, so that they refer to the request that the client sent.

Each round is fitted separately, so this precedes the joining of rounds.
"""

from functools import partial

from windowfit.calls.context import CallContext
from windowfit.calls.values import PreparedRequest
from windowfit.fitting.citations.reply import ReplyCitationMapper
from windowfit.flow import Computation, Flow
from windowfit.formats.citations import CitationSyntax
from windowfit.formats.framing import Frame, Framing
from windowfit.formats.json_fields import Json


class CitationRewriter:
    def __init__(self, syntax: CitationSyntax, mapper: ReplyCitationMapper) -> None:
        self._syntax = syntax
        self._mapper = mapper

    def rewrite_fields(self, fields: Json) -> Flow[Json | None]:
        """Return the rewritten body or event, `fields` itself if nothing changes, or None for an event to remove."""
        if not self._syntax.has_response_citation(fields):
            return fields
        edited: Json | None = yield Computation(partial(self._syntax.edit_response, fields, self._mapper.map_citation))
        return fields if edited == fields else edited

    def rewrite_frames(self, frames: list[Frame], framing: Framing) -> Flow[list[Frame]]:
        """Return `frames` with their citations rewritten. Every other frame keeps its bytes."""
        rewritten_frames = []
        for frame in frames:
            event = (yield from self.rewrite_fields(frame.event)) if frame.event else frame.event
            if event is frame.event:
                rewritten_frames.append(frame)
            elif event:
                rewritten_frames.append(Frame(framing.encode_event(event, is_first=False), event))
        return rewritten_frames


def create_citation_rewriter(context: CallContext, prepared: PreparedRequest) -> Flow[CitationRewriter | None]:
    """Return the rewriter for the response to `prepared`, or None if fitting changed no source."""
    request = prepared.fit_input.client_request
    syntax = request.create_citation_syntax()
    if syntax is None:
        return None
    sent_messages = prepared.fitted.request[request.format.messages_key]
    original_sources = yield from context.run_computation(partial(syntax.group_sources, request.raw_messages))
    sent_sources = syntax.group_sources(sent_messages)
    if sent_sources == original_sources:
        return None
    return CitationRewriter(syntax, ReplyCitationMapper(syntax, original_sources, sent_sources))
