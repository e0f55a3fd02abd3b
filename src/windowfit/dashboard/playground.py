"""The endpoints of the Playground's Request view. They make no network request."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from windowfit.api import fit
from windowfit.budget import Budget
from windowfit.dashboard.endpoints import Form
from windowfit.dashboard.outline import build_outline
from windowfit.dashboard.settings import SettingsForm, build_budget, format_settings
from windowfit.documents import Document, parse_documents
from windowfit.errors import DoesNotFit, InvalidInput
from windowfit.fitting.report import Fitted
from windowfit.fitting.text.markup import escape_surrogates
from windowfit.formats import parse_request
from windowfit.formats.base import ParsedRequest
from windowfit.formats.batch_entries import RequestEntry
from windowfit.insight.replay import parse_log_text, parse_transcript
from windowfit.json_text import parse_json_list
from windowfit.messages import Prompt


class FitForm(SettingsForm):
    """`request` and `documents` are JSON text, because a browser that parsed them would round large integers."""

    request: str
    documents: str = ""


class FileForm(Form):
    text: str


def preview_fit(server_budget: Budget, form: FitForm) -> dict[str, Any]:
    """Return the fitted request with its report and outlines, or a `refusal` if it does not fit."""
    request = _parse_request_text(form.request, form.model)
    documents = parse_documents(parse_json_list(form.documents, "Documents"))
    budget = build_budget(server_budget, form.settings, request.model)
    result = describe_settings(server_budget, budget, request.model)
    try:
        fitted = fit(request.raw_fields, budget, api=request.api, model=request.model, documents=documents)
    except DoesNotFit as error:
        return result | describe_refusal(error)
    return result | describe_fit(fitted, request.prompt, documents)


def describe_settings(server_budget: Budget, budget: Budget, model: str | None) -> dict[str, Any]:
    return {"settings": format_settings(server_budget, budget, model), "cache": budget.cache, "margin": budget.margin}


def describe_refusal(error: DoesNotFit) -> dict[str, Any]:
    sizes = {"needed": error.needed, "available": error.available, "parts": error.parts}
    return {"refusal": {"message": str(error), "setting": error.setting, **sizes}}


def describe_fit(fitted: Fitted, original_prompt: Prompt, documents: Sequence[Document] = ()) -> dict[str, Any]:
    report = fitted.report
    fitted_json = json.dumps(fitted.request, indent=2, ensure_ascii=False)
    return {
        "report": report.to_dict(),
        "currency": report.prices.currency if report.prices else None,
        "given": build_outline(original_prompt, documents, report.cuts),
        "sent": build_outline(parse_request(fitted.request, report.api, report.model).prompt, truncates_text=False),
        "request": escape_surrogates(fitted_json),
    }


def detect_file_kind(form: FileForm) -> str:
    """Return `log`, `documents` or `request`. An invalid file is a `request`, so that the editor shows its text."""
    try:
        values = parse_log_text(form.text, "file").values
    except InvalidInput:
        return "request"
    if not values or (len(values) == 1 and RequestEntry(values[0], "file").is_request):
        return "request"
    with suppress(InvalidInput):
        parse_transcript(values, unlogged_tokens=0)
        return "log"
    if not any(isinstance(value, dict) and "role" in value for value in values):
        with suppress(InvalidInput):
            parse_documents(values)
            return "documents"
    return "request"


def _parse_request_text(text: str, model: str | None) -> ParsedRequest:
    """Return the request in `text`. `model` replaces the one in its body."""
    values = parse_json_list(text, "Request")
    if len(values) != 1:
        raise InvalidInput(
            f"The request must be one JSON object; got {len(values):,} values. Paste documents under Documents, and "
            "open several requests under Agent log."
        )
    request = parse_request(RequestEntry(values[0], "Request").request, model=model)
    if model and request.format.has_model_field:
        return parse_request({**request.raw_fields, "model": model}, request.api, model)
    return request
