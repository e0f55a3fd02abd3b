"""Summarisers for the clients of the official SDKs, which are recognised by their attributes and never imported."""

from functools import partial
from http import HTTPStatus
from typing import Any

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.errors import InvalidSetting
from windowfit.fitting.summaries.prompt import build_summary_schema
from windowfit.fitting.summaries.summarizer import Summarizer, SummaryResponse, call_function
from windowfit.flow import Flow
from windowfit.formats import get_format
from windowfit.messages import Api

_SCHEMA_REJECTED_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_CONTENT)


def summarizer(client: Any, model: str, budget: Budget | None = None) -> Summarizer:
    """Return a value for `summarize=` that calls `model` through an OpenAI, Anthropic or Gemini client, sync or async.

    Gemini's async client is `client.aio`. `budget` supplies the window, tokenizer or prices that the catalogue lacks.
    Raise `InvalidSetting` if `client` is not supported or the window of `model` is unknown.
    """
    if hasattr(getattr(client, "chat", None), "completions"):
        request_summary = _request_openai_summary
    elif hasattr(getattr(client, "messages", None), "create"):
        request_summary = _request_anthropic_summary
    elif hasattr(getattr(client, "models", None), "generate_content"):
        request_summary = _request_gemini_summary
    else:
        raise InvalidSetting(
            f"`client` must be an OpenAI, Anthropic or Gemini client; got {type(client).__name__}. "
            "For another client, set `summarize` to a function from a prompt to the reply's text."
        )
    result = Summarizer(partial(request_summary, client, model), model, budget)
    result.resolve_model_limits()  # Report an unknown window now, not when a conversation first needs a summary.
    return result


def _request_openai_summary(client: Any, model: str, prompt: str, max_tokens: int) -> Flow[SummaryResponse]:
    model_info = catalog.lookup(model)
    # Compatible servers may ignore the newer name of the limit, and OpenAI's reasoning models reject the older one.
    is_openai_model = model_info.provider in ("openai", "azure") if model_info else "Azure" in type(client).__name__
    limit_name = "max_completion_tokens" if is_openai_model else "max_tokens"
    arguments = {"model": model, "messages": [{"role": "user", "content": prompt}], limit_name: max_tokens}
    create_completion = partial(client.chat.completions.create, **arguments)
    if schema := build_summary_schema(model, max_tokens):
        response_format = {"type": "json_schema", "json_schema": {"name": "notes", "schema": schema}}
        try:
            response = yield from call_function(create_completion, response_format=response_format)
        except Exception as error:
            if getattr(error, "status_code", None) not in _SCHEMA_REJECTED_STATUSES:
                raise
        else:
            return _parse_response("openai-chat", response, max_tokens)
    response = yield from call_function(create_completion)
    return _parse_response("openai-chat", response, max_tokens)


def _request_anthropic_summary(client: Any, model: str, prompt: str, max_tokens: int) -> Flow[SummaryResponse]:
    messages = [{"role": "user", "content": prompt}]
    response = yield from call_function(client.messages.create, model=model, messages=messages, max_tokens=max_tokens)
    return _parse_response("anthropic", response, max_tokens)


def _request_gemini_summary(client: Any, model: str, prompt: str, max_tokens: int) -> Flow[SummaryResponse]:
    config = {"max_output_tokens": max_tokens}
    response = yield from call_function(client.models.generate_content, model=model, contents=prompt, config=config)
    return _parse_response("gemini", response, max_tokens)


def _parse_response(api: Api, response: Any, max_tokens: int) -> SummaryResponse:
    parser = get_format(api).create_response_parser(max_tokens)
    parser.parse_body(response.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False))
    return SummaryResponse.from_parser(parser)
