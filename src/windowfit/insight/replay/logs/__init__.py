"""Detects the kind of a log, and reads it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from windowfit import validation
from windowfit.counting import get_token_counter
from windowfit.errors import InvalidInput
from windowfit.formats.json_fields import Json
from windowfit.formats.response import MALFORMED_RESPONSE_ERRORS
from windowfit.insight.replay.logs.base import LogReader
from windowfit.insight.replay.logs.claude_code import ClaudeCodeReader
from windowfit.insight.replay.logs.codex import CodexReader
from windowfit.insight.replay.logs.pi import PiReader
from windowfit.insight.replay.logs.requests import RequestReader
from windowfit.insight.replay.transcript import LoggedCall, Transcript

_CLIENT_READERS = (CodexReader, ClaudeCodeReader, PiReader)


def parse_transcript(
    entries: Sequence[Any],
    name: str = "transcript",
    *,
    api: str | None = None,
    model: str | None = None,
    split_turns: bool | None = None,
    unlogged_tokens: int | None = None,
) -> Transcript:
    """Return the calls in `entries`, the JSON values of a Claude Code, Codex or pi log, or a list of requests.

    `model` replaces the logged models. `api` and `split_turns` apply to requests: with `split_turns`, each reply in a
    request is one call, which is the default for a single request. `unlogged_tokens` defaults to the difference between
    the first billed input and its count. Raise `InvalidInput`, with `name`, if an entry is malformed or no call exists.
    """
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict):
            raise InvalidInput(f"{name}, entry {number}: expected a JSON object; got {type(entry).__name__}.")
    reader = _create_client_reader(entries) or RequestReader(
        api, model, splits_turns=len(entries) == 1 if split_turns is None else split_turns
    )
    for number, entry in enumerate(entries, 1):
        try:
            reader.read_entry(entry)
        except InvalidInput as error:
            raise InvalidInput(f"{name}, entry {number}: {error}") from None
        except MALFORMED_RESPONSE_ERRORS:
            raise InvalidInput(f"{name}, entry {number}: this is not a valid entry of a {reader.source} log.") from None
    if not reader.calls:
        raise InvalidInput(f"{name} contains no call to a model.")

    if unlogged_tokens is None:
        unlogged_tokens = _estimate_unlogged_tokens(reader.calls, name)
    return Transcript(
        name=name,
        source=reader.source,
        calls=[replace(call, model=model) for call in reader.calls] if model else reader.calls,
        unlogged_tokens=validation.validate_tokens("unlogged_tokens", unlogged_tokens, minimum=0),
    )


def _create_client_reader(entries: Sequence[Json]) -> LogReader | None:
    for reader_class in _CLIENT_READERS:
        if any(map(reader_class.matches_entry, entries)):
            return reader_class()
    return None


def _estimate_unlogged_tokens(calls: Sequence[LoggedCall], name: str) -> int:
    """Return the billed input that the log does not explain, at the first call with usage, or 0."""
    call = next((call for call in calls if call.billed_input_tokens), None)
    if call is None:
        return 0
    try:
        prompt = call.build_request().prompt
    except InvalidInput as error:
        raise InvalidInput(f"{name}: {error}") from None
    logged_tokens = get_token_counter(call.model, call.format.name, None).count_prompt(prompt).tokens
    return max(call.billed_input_tokens - logged_tokens, 0)
