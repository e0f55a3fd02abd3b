"""The hidden steps of one conversation: those that earlier requests stored, and those of the reply being written."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from windowfit.fitting.expansion.expander import Expander, FailedLookup
from windowfit.fitting.expansion.lookup import Lookup
from windowfit.fitting.expansion.tool import EXPAND_TOOL_NAME
from windowfit.fitting.text.markup import GAP_MARKER
from windowfit.formats.hidden_calls import HiddenCall, ModelOutput, compute_digest
from windowfit.formats.hidden_steps import HiddenStep
from windowfit.formats.json_fields import Json, encode_compact

_MAX_STORED_STEPS = 16
_MAX_CALLS_PER_STEP = 16
_MAX_PAGES = 3
"""The size of all results in a request. Older results give way to newer ones."""
_MAX_EARLIER_PAGES = 2
"""The same for a result that an earlier reply fetched."""
_EVICTED_RESULT = "[This result is omitted to save space.]"
_EXCESS_CALL_RESULT = f"Not run: at most {_MAX_CALLS_PER_STEP} calls can be made at once."
_FAILED_ARGUMENTS = encode_compact({"query": GAP_MARKER})
_FAILED_RESULT = "Nothing was found."


class _StoredCall(NamedTuple):
    id: str | None
    item_id: str | None
    lookup: Any
    """A `Lookup`, or None if the call failed."""
    result_digest: str
    has_spaces: bool
    """Whether the model put spaces in the arguments. The cache holds if they are written in the same way."""


class _StoredStep(NamedTuple):
    """A step as JSON arrays of ids, positions and digests."""

    message_index: int
    calls: list[Any]
    block_digests: list[str]
    reasoning_key: str


class StepLog:
    def __init__(self, api: str) -> None:
        self._api = api
        self._steps: list[HiddenStep] = []
        self._stored_steps: list[Any] = []

    def restore_steps(self, value: Any, expander: Expander) -> None:
        """Rebuild the steps of `value`, a result of `to_json`, from the request of `expander`."""
        messages = expander.source.request.prompt.messages
        for entry in value.get(self._api, ()):  # Ids and indexes are specific to a format.
            stored = _StoredStep(*entry)
            if stored.message_index >= len(messages) or messages[stored.message_index].role != "assistant":
                continue
            self._stored_steps.append(entry)
            stored_calls = [_StoredCall(*call) for call in stored.calls]
            if not stored.block_digests:  # Otherwise the client's reply has reasoning that needs its calls.
                stored_calls = [call for call in stored_calls if call.lookup]
            if stored_calls:
                calls, results = zip(*(_restore_call(call, expander) for call in stored_calls), strict=True)
                output = ModelOutput(calls, (), stored.block_digests, stored.reasoning_key)
                self._steps.append(HiddenStep(stored.message_index, output, results))

    def answer_calls(self, output: ModelOutput, expander: Expander) -> None:
        """Add the step in which the calls of `output` are answered."""
        results = []
        stored_calls = []
        for call in output.calls[:_MAX_CALLS_PER_STEP]:
            try:
                lookup = expander.resolve_arguments(call.arguments)
                results.append(expander.format_result(lookup))
            except FailedLookup as error:
                lookup = None
                results.append(str(error))
            digest = compute_digest(results[-1]) if lookup else ""
            stored_calls.append(_StoredCall(call.id, call.item_id, lookup, digest, '": ' in call.arguments))
        results += [_EXCESS_CALL_RESULT] * (len(output.calls) - len(results))
        message_index = len(expander.source.request.prompt.messages)
        self._steps.append(HiddenStep(message_index, output, results))
        stored = _StoredStep(message_index, stored_calls, list(output.block_digests), output.reasoning_key)
        self._stored_steps.append(stored)

    def list_steps(self, expander: Expander) -> list[HiddenStep]:
        """Return the steps to send, with a marker in place of each result that exceeds the size limit."""
        steps = []
        total_tokens = 0
        for step in reversed(self._steps):
            max_tokens = expander.page_tokens * (_MAX_PAGES if step.output.messages else _MAX_EARLIER_PAGES)
            results = []
            for result in step.results:
                _, _, text = result.partition("\n")  # A page's size excludes its heading. An error has one line.
                token_count = expander.counter.count_upper_bound(text)
                is_kept = total_tokens + token_count <= max_tokens
                total_tokens += token_count if is_kept else 0
                results.append(result if is_kept else _EVICTED_RESULT)
            steps.append(replace(step, results=results))
        return steps[::-1]

    def to_json(self) -> Json:
        """Return the newest steps, without any text of the request or of the model."""
        return {self._api: json.loads(json.dumps(self._stored_steps[-_MAX_STORED_STEPS:]))}


def _restore_call(stored: _StoredCall, expander: Expander) -> tuple[HiddenCall, str]:
    """Return the call and its result. A result is only repeated if the request still gives exactly that text."""
    call = HiddenCall(stored.id, EXPAND_TOOL_NAME, _FAILED_ARGUMENTS, stored.item_id)
    if not stored.lookup:
        return call, _FAILED_RESULT
    lookup = Lookup.from_json(stored.lookup)
    try:
        result = expander.format_result(lookup)
    except FailedLookup:
        return call, _EVICTED_RESULT
    if compute_digest(result) != stored.result_digest:
        return call, _EVICTED_RESULT
    return call._replace(arguments=_encode_arguments(expander.rebuild_arguments(lookup), stored.has_spaces)), result


def _encode_arguments(arguments: Json, has_spaces: bool) -> str:
    return json.dumps(arguments, ensure_ascii=False) if has_spaces else encode_compact(arguments)
