"""The rules that apply once a cap is set, so that no request generates text without being counted."""

from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from windowfit import catalog
from windowfit.calls.context import CallContext, CallOptions
from windowfit.calls.errors import CostExceeded
from windowfit.calls.quota_limiter import QuotaAmount
from windowfit.calls.values import PreparedRequest
from windowfit.errors import InvalidInput
from windowfit.fitting.limits import resolve_limits
from windowfit.fitting.report import Report
from windowfit.formats.json_fields import Json
from windowfit.formats.request_json import find_ambiguous_key
from windowfit.messages import Media, Prompt, ToolResult

# Substrings of the types of tools that the provider runs, and whose results it bills as input.
_HOSTED_TOOL_KINDS = ("search", "fetch", "retrieval", "urlcontext", "mcp", "codeinterpreter", "codeexecution")
_DEFERRED_TOOL_SEARCH_KIND = "toolsearch"
_MAX_QUOTED_KEY_CHARACTERS = 40


def has_spending_cap(options: CallOptions) -> bool:
    """Return whether `options` limit what a call to any model may cost."""
    return bool(options.budget.quotas) or _has_setting(options, "max_cost")


def has_cap(options: CallOptions) -> bool:
    """Return whether `options` limit the input or the cost of a call to any model."""
    return has_spending_cap(options) or _has_setting(options, "max_input")


def _has_setting(options: CallOptions, name: str) -> bool:
    budget = options.budget
    return getattr(budget, name) is not None or any(table.get(name) is not None for table in budget.models.values())


def can_forward_uncounted(context: CallContext) -> bool:
    """Return whether the request is within every cap, whichever model it names and whatever its body means."""
    if not has_cap(context.options):
        return True
    if has_spending_cap(context.options) or context.route.has_stored_input:
        return False
    budget = context.options.budget
    limits = [budget.max_input, *(budget.for_model(pattern).max_input for pattern in budget.models)]
    return len(context.http_request.body) <= min(filter(None, limits), default=0)  # No token is shorter than a byte.


def check_keys(context: CallContext, fields: Json) -> None:
    """Raise `InvalidInput` if a cap is set and the upstream may read a field that windowfit does not count."""
    wire_format = context.route.format
    if wire_format and has_cap(context.options) and (key := find_ambiguous_key(fields, wire_format.messages_key)):
        raise InvalidInput(
            f"The request has a nonstandard or second spelling of the key {key[:_MAX_QUOTED_KEY_CHARACTERS]!a}, "
            "so it cannot be counted. Send the key once, as the API spells it."
        )


def resolve_billed_model(context: CallContext, fields: Json) -> str | None:
    """Return the model whose caps and prices apply.

    Azure runs the deployment in the path and ignores the body's `model`. Without a cap the body still has priority,
    because a deployment's name need not identify its model.
    """
    options = context.options
    deployment = context.route.model
    if deployment and has_cap(options):
        has_model_table = options.budget.for_model(deployment) is not options.budget
        if has_model_table or (has_spending_cap(options) and (not options.is_trusted or catalog.lookup(deployment))):
            return deployment
    return context.route.resolve_model(fields)


class WorstCase(NamedTuple):
    """The most that one round can use. `cost` is 0 if the prices are unknown, and `output_tokens` None if unbounded."""

    input_tokens: int
    output_tokens: int | None
    cost: Decimal

    @classmethod
    def from_report(cls, report: Report) -> WorstCase:
        cost = report.cost - (report.summary_cost or 0) if report.cost else Decimal(0)
        return cls(report.upper, report.output_limit, cost)

    def to_quota_amount(self) -> QuotaAmount | None:
        return None if self.output_tokens is None else QuotaAmount(self.input_tokens + self.output_tokens, self.cost)


def get_worst_case(context: CallContext, prepared: PreparedRequest) -> WorstCase:
    """Return what the round must reserve. Under a spending cap, input that is not in the request fills the window.

    Raise `CostExceeded` if such input has no bound, or exceeds what remains of `max_cost`.
    """
    report = prepared.fitted.report
    request = prepared.fit_input.request
    source = None
    if has_spending_cap(context.options) and find_unseen_input(request.prompt):  # Fitting may have cut that input.
        source = find_unseen_input(request.format.parse_request(prepared.fitted.request, report.model).prompt)
    if source is None and not context.budget.quotas:
        return WorstCase.from_report(report)

    if report.model != request.model:
        request = request.with_model(report.model)
    limits = resolve_limits(request, context.get_calibrated_budget(report.model))
    output_tokens = report.output_limit or limits.get_longest_reply(report.input_tokens)
    limits = replace(limits, output=output_tokens or report.output_reserve, writes_output=True)

    def build_worst_case(input_tokens: int) -> WorstCase:
        cost = limits.get_worst_cost(input_tokens) or Decimal(0)
        return WorstCase(input_tokens, output_tokens and output_tokens * limits.choices, cost)

    if source is None:
        return build_worst_case(report.upper)
    problem = f"The size of {source} is unknown until the provider bills it"
    window_tokens = limits.input_cap or limits.window
    if window_tokens is None:
        raise CostExceeded(f"{problem}, and the model's window is unknown too. Set `window`, or send the input inline.")
    worst_case = build_worst_case(window_tokens)
    context.ledger.check_cost(worst_case.cost, f"{problem}. A full window of {window_tokens:,} tokens")
    return worst_case


def find_unseen_input(prompt: Prompt) -> str | None:
    """Return a description of billed input that `prompt` only refers to, or None if it has none.

    An image by URL is not such input: the provider scales it, so its count has an upper bound.
    """
    for field_name in prompt.server_input_fields:
        return f"the input from `{field_name}`"
    for tool in prompt.tools:
        kind = tool.kind.lower().replace("_", "")
        if any(name in kind for name in _HOSTED_TOOL_KINDS) and not kind.startswith(_DEFERRED_TOOL_SEARCH_KIND):
            return "the results of a hosted tool"
    for message in prompt.messages:
        for part in message.parts:
            for content in part.content if isinstance(part, ToolResult) else (part,):
                if isinstance(content, Media) and content.data is None and content.kind != "image":
                    return "a file that is given by URL or id"
    return None
