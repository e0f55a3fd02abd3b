"""Stage 6 for an accepted request: applies `on_length` to a reply that ended at its output limit."""

import re
from dataclasses import dataclass, replace

from windowfit.calls.context import CallContext
from windowfit.calls.values import Continue, Fail, Finish, NextStep, PreparedRequest, Retry, RoundResult
from windowfit.fitting.limits import resolve_limits

_MIN_LIMIT_GROWTH_FACTOR = 2
_MAX_LIMIT_GROWTH_FACTOR = 4
# An object, or an array of objects, arrays, strings or numbers. Prose can start with a bracket too.
_JSON_START = re.compile(r"""\s*(?:```json|(?:```\s*)?(?:\{\s*"|\[\s*(?:[{\["]|-?[\d.]+\s*,)))""")


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyProgress:
    """What the rounds so far have produced."""

    policy: str
    """The result of `resolve_length_policy` for the first round."""
    has_client_limit: bool
    """Whether the client's request states an output limit."""
    round_count: int = 1
    """The accepted rounds, not counting the retries of a rejected request."""
    text: str = ""
    """The text that is committed to the client's reply."""
    is_repeating: bool = False
    """Whether the latest round repeated `text` instead of continuing it."""


def resolve_length_policy(context: CallContext, prepared: PreparedRequest) -> str:
    """Return the `on_length` policy. `auto` becomes `pass` unless windowfit wrote or lowered the output limit."""
    policy = context.budget.length_policy
    if policy != "auto":
        return policy
    sent_limit = prepared.fitted.report.output_limit
    client_limit = prepared.fit_input.request.prompt.output_limit
    is_own_limit = sent_limit is not None and (client_limit is None or sent_limit < client_limit)
    return "auto" if is_own_limit else "pass"


def choose_next_step(
    context: CallContext, prepared: PreparedRequest, result: RoundResult, progress: ReplyProgress
) -> NextStep:
    """Decide what follows the round of `result`, which has been read to its end."""
    policy = progress.policy
    if progress.is_repeating:
        return Fail("the model began to repeat itself")
    if result.stop_reason != "length" or policy == "pass":
        return Finish()
    if policy == "auto":
        if not is_structured_reply(prepared, result):
            return Finish()
        # The client already has the start of a stream, and a limit was only lowered for lack of room.
        if result.is_stream or progress.has_client_limit:
            return Fail(f"its limit of {result.report.output_limit:,} tokens was set by the budget")
    if policy == "raise":
        return Fail('on_length is "raise"')
    if result.is_capped and isinstance(context.budget.stream_cap, int):
        return Fail("it reached stream_cap")
    if progress.round_count >= context.budget.max_rounds:
        return Fail(f"max_rounds ({context.budget.max_rounds}) is used up")
    request = prepared.fit_input.request
    if request.has_server_conversation:
        return Fail("the server would add each further round to the conversation that it holds")

    has_text = bool(progress.text.strip())
    if has_text and not needs_higher_limit(prepared, result):
        return Continue(prepared.constraints)
    model = result.report.model
    current_limit = get_effective_output_limit(result)
    max_limit = resolve_limits(request.with_model(model), context.get_calibrated_budget(model)).max_output
    if max_limit and max_limit <= current_limit:
        return Fail(f"its limit of {current_limit:,} tokens is the most that the model or sections.output.max allows")
    next_limit = _grow_output_limit(result, current_limit)
    constraints = replace(prepared.constraints, output_limit=min(next_limit, max_limit or next_limit))
    return Continue(constraints) if has_text else Retry(constraints, "length")


def is_structured_reply(prepared: PreparedRequest, result: RoundResult) -> bool:
    """Return whether the reply is a tool call or a value such as JSON, of which a program cannot use a part."""
    reply = result.reply
    is_json = _JSON_START.match(reply.text) is not None
    request = prepared.fit_input.request
    # Gemini omits a tool call that is cut off, which leaves an empty reply.
    has_tool_call = reply.has_tool_call or (bool(request.prompt.tools) and not reply.text.strip())
    return is_json or has_tool_call or request.has_structured_output()


def needs_higher_limit(prepared: PreparedRequest, result: RoundResult) -> bool:
    """Return whether the round ended where it cannot be continued: in a value, in a tool call, or before any text."""
    reply = result.reply
    return prepared.fit_input.request.requires_complete_response() or reply.has_tool_call or not reply.text.strip()


def get_effective_output_limit(result: RoundResult) -> int:
    """Return the request's output limit, or else the size of the reply, which the window or a server default ended."""
    if result.report.output_limit:
        return result.report.output_limit
    reply = result.reply
    output_tokens = reply.usage.output_tokens if reply.usage else result.counter.count_estimate(reply.text)
    return max(output_tokens, 1)


def _grow_output_limit(result: RoundResult, current_limit: int) -> int:
    """Unused output costs nothing, so the limit grows fast, but only by the minimum if input would have to be cut."""
    report = result.report
    available_tokens = report.output_reserve + report.input_budget - report.upper
    return max(
        _MIN_LIMIT_GROWTH_FACTOR * current_limit, min(_MAX_LIMIT_GROWTH_FACTOR * current_limit, available_tokens)
    )
