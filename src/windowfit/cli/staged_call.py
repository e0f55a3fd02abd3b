"""The call that `read` and `write` make. It runs through the same gateway as `wrap`, with files as its documents."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import click

from windowfit import flow
from windowfit.budget import Budget
from windowfit.calls import CallOptions, Gateway, LiveCall
from windowfit.calls.errors import ReplyCut
from windowfit.calls.stages import OutlineWriter, StagePlan, plan_reading
from windowfit.calls.stages.runner import sum_costs
from windowfit.cli.checkpoint import open_checkpoint
from windowfit.cli.document_files import read_documents, read_text_document
from windowfit.cli.endpoint import Endpoint
from windowfit.cli.files import STDIO_PATH, get_display_name
from windowfit.cli.options import add_budget_options, add_options, api_option, decode_argument
from windowfit.cli.overrides import apply_assignments, parse_assignment
from windowfit.cli.terminal import print_json, print_text
from windowfit.errors import DoesNotFit, InvalidInput, InvalidSetting, WindowfitError
from windowfit.fitting.limits import resolve_limits
from windowfit.fitting.pipeline import fit_request
from windowfit.formats import get_format, get_format_for_model
from windowfit.formats.base import ParsedRequest
from windowfit.formats.edits import Edits, NewMessage
from windowfit.options import FitOptions

_OPTIONS = (
    click.option("--model", required=True, metavar="NAME", help="The model."),
    click.option("--endpoint", "endpoint_url", metavar="URL", help="Its server, such as http://127.0.0.1:8080."),
    api_option,
    click.option("--instructions", type=decode_argument, default="", metavar="TEXT", help="The system prompt."),
    click.option(
        "--field",
        "field_assignments",
        multiple=True,
        metavar="NAME=VALUE",
        help="A field of the request, as in temperature=0.",
    ),
    click.option(
        "--plan",
        "is_plan_only",
        is_flag=True,
        help="Print the number of calls and the worst-case cost, and send nothing.",
    ),
    click.option(
        "--store",
        "store_url",
        envvar="WINDOWFIT_STORE",
        metavar="URL",
        help="The store for the call's record and notes.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print the text and the report as one JSON object."),
    click.option("--quiet", "-q", "is_quiet", is_flag=True, help="Write no progress and no report."),
    add_budget_options("window", "max_input", "max_cost", "prices", "output", "margin", "tokenizer"),
)
_JSON_RECORD_FIELDS = ("stop", "rounds", "input_tokens", "output_tokens", "cost")


@dataclass(frozen=True, slots=True, kw_only=True)
class StagedCallOptions:
    """The values of the options that `add_staged_call_options` adds, except the budget."""

    model: str
    endpoint_url: str | None
    api: str | None
    instructions: str
    field_assignments: Sequence[str]
    is_plan_only: bool
    store_url: str | None
    as_json: bool
    is_quiet: bool


def add_staged_call_options[F: Callable[..., Any]](command: F) -> F:
    return add_options(command, *_OPTIONS)


def run_staged_call(prompt: str, paths: Sequence[str], budget: Budget, options: StagedCallOptions) -> None:
    """Send `prompt` with the documents in `paths`, and print the answer. With `--plan`, print only the plan."""
    if not prompt.strip():
        raise InvalidSetting("The prompt is empty. Pass it as the first argument.")
    if os.path.exists(prompt):  # If the prompt is omitted, the first path takes its position and would not be read.
        raise InvalidSetting(f"{prompt} is a file. Pass the prompt as the first argument, in quotation marks.")
    documents = [document for path in paths for document in _read_source(path)]
    request = _build_request(prompt, options)
    fit_options = FitOptions(documents)
    if request.has_stream_field:
        raise InvalidSetting("This command prints only complete answers. Remove --field stream.")
    if options.is_plan_only:
        plan = _build_plan(request, replace(budget, overflow="refuse"), fit_options)
        if options.as_json:
            print_json(asdict(plan))
        else:
            print_text(plan)
        return
    if not options.endpoint_url:
        raise InvalidSetting("Pass the model's server as --endpoint URL, or add --plan to send nothing.")

    endpoint = Endpoint(options.endpoint_url)
    progress = None if options.is_quiet else _print_progress
    call_options = CallOptions(replace(budget, overflow="stages"), fit_options, progress=progress)
    call_key = json.dumps([endpoint.origin, request.raw_fields, request.model, list(paths)])
    with _open_gateway(options.store_url, call_key) as gateway:
        http_request = endpoint.build_request(request.raw_fields, request.api, request.model)
        call = gateway.start_call(http_request, endpoint, call_options)
        try:
            head = flow.run_flow(call.read_head())
        finally:
            flow.run_flow(call.close())
        response = endpoint.parse_response(head.status, head.body or b"", request.api)
        _print_answer(response.text, call, options)
        # These are raised inside the block, so that an incomplete answer keeps the checkpoint.
        if response.stop_reason == "length":
            raise ReplyCut("The answer is cut off. Raise --output, or use `windowfit write`.", response.text)
        if response.stop_reason not in ("stop", None):
            raise WindowfitError(f"The answer has the stop reason `{response.stop_reason}`, and may be incomplete.")


def _read_source(path: str) -> list[Any]:
    """Return the documents in `path`. Standard input is one text. Raise InvalidInput if all are blank."""
    documents = [read_text_document(path, "input")] if path == STDIO_PATH else read_documents(path)
    if all(map(_is_blank, documents)):
        raise InvalidInput(f"There is no text in {get_display_name(path)}.")
    return documents


def _is_blank(document: Any) -> bool:
    return isinstance(document, dict) and "text" in document and not str(document["text"]).strip()


def _build_request(prompt: str, options: StagedCallOptions) -> ParsedRequest:
    wire_format = get_format(options.api) if options.api else get_format_for_model(options.model)
    empty_request = wire_format.build_empty_request(options.model)
    fields = empty_request.apply_edits(Edits([NewMessage("user", prompt)], instructions=(options.instructions, "")))
    fields = apply_assignments(fields, map(parse_assignment, options.field_assignments))
    return wire_format.parse_request(fields, empty_request.model)


def _build_plan(request: ParsedRequest, budget: Budget, fit_options: FitOptions) -> StagePlan:
    """Return the number of calls and their worst-case cost. `budget` must have `overflow="refuse"`."""
    try:
        fitted = flow.run_flow(fit_request(request, budget, fit_options))
        if budget.length_policy == "outline":
            return OutlineWriter(request.format.parse_request(fitted.request, fitted.report.model), budget).plan
    except DoesNotFit:
        return flow.run_flow(plan_reading(request, budget, fit_options))
    max_calls = budget.max_rounds if budget.length_policy == "continue" else 1
    limits = resolve_limits(request, budget).limit_output_to_half_window()
    continuation_costs = [limits.get_worst_cost(limits.input)] * (max_calls - 1)
    return StagePlan("Answering at once", 1, max_calls, sum_costs([fitted.report.cost, *continuation_costs]))


@contextmanager
def _open_gateway(store_url: str | None, call_key: str) -> Iterator[Gateway]:
    """Yield a gateway that saves completed stages in the store, or else in the checkpoint file for `call_key`."""
    if store_url:
        from windowfit.store import Store

        with Store(store_url) as store:
            yield Gateway(store.record, store, store.quota_counters)
    else:
        with open_checkpoint(call_key) as checkpoint:
            yield Gateway(state_store=checkpoint)


def _print_progress(completed_steps: int, total_steps: int, description: str) -> None:
    prefix = f"[{completed_steps}/{total_steps}] " if completed_steps else ""
    print_text(prefix + description, to_stderr=True)


def _print_answer(text: str, call: LiveCall, options: StagedCallOptions) -> None:
    record = call.record
    report = call.report
    assert record
    assert report
    if options.as_json:
        record_fields = {name: getattr(record, name) for name in _JSON_RECORD_FIELDS}
        print_json({"text": text, **record_fields, "notes": record.notes, "report": report.to_dict()})
        return
    print_text(text)
    if not options.is_quiet:
        cut_lines = [f"{cut.place}: {cut.reason}" for cut in report.cuts if cut.section != "output"]
        cost = "cost unknown" if record.cost is None else f"costing {record.cost:.4f}"
        print_text("\n".join(["", *cut_lines, *record.notes, f"Calls: {record.rounds:,}, {cost}."]), to_stderr=True)
