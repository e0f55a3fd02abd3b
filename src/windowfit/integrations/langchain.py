"""Middleware for LangChain's agents, which fits each model call of any chat model."""

from asyncio import to_thread
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import SystemMessage
from langchain_core.utils.function_calling import convert_to_openai_tool

from windowfit.api import fit
from windowfit.budget import Budget
from windowfit.fitting.report import Report
from windowfit.formats import claude
from windowfit.formats.json_fields import Json, encode_compact
from windowfit.integrations.budgets import resolve_host_budget, validate_host_budget
from windowfit.integrations.langchain_messages import EncodedMessages, remove_thinking

# Each chat model has its own name for these settings.
_MODEL_NAME_FIELDS = ("model_name", "model", "model_id")
_OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_output_tokens", "num_predict")


class FitMiddleware(AgentMiddleware[Any, Any]):
    """Fits what each model call receives into `budget`. The agent's state keeps the whole history.

    `model` overrides the chat model's name, and `on_report` receives each report.
    """

    def __init__(
        self,
        budget: Budget | None = None,
        *,
        model: str | None = None,
        on_report: Callable[[Report], object] | None = None,
    ) -> None:
        super().__init__()
        self._budget = validate_host_budget(budget)
        self._model = model
        self._on_report = on_report

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return handler(self._fit_request(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        return await handler(await to_thread(self._fit_request, request))

    def _fit_request(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        chat_model = request.model
        model_name = self._model or _get_model_name(chat_model)
        limit_field = next((name for name in _OUTPUT_LIMIT_FIELDS if hasattr(chat_model, name)), "max_tokens")
        output_limit = request.model_settings.get(limit_field) or getattr(chat_model, limit_field, None)
        system_messages = [request.system_message] if request.system_message else []
        messages = EncodedMessages([*system_messages, *request.messages])
        tools = [_encode_tool(tool) for tool in request.tools]
        fields = {
            "messages": messages.entries,
            "tools": tools,
            "tool_choice": _encode_tool_choice(request.tool_choice),
            "response_format": _encode_response_format(request.response_format),
            "max_tokens": output_limit,
        }
        budget = self._resolve_budget(chat_model, model_name)
        fitted = fit(fields, budget, api="openai-chat", model=model_name, keep=messages.find_required_indexes())
        if self._on_report:
            self._on_report(fitted.report)
        if not fitted.changed:
            return request

        fitted_messages = messages.decode_entries(fitted.request["messages"])
        if fitted.report.is_input_cut and claude.has_thinking_binding(model_name):
            fitted_messages = [remove_thinking(message) for message in fitted_messages]
        if system_messages and isinstance(system_message := fitted_messages[0], SystemMessage):
            request = request.override(system_message=system_message)
            del fitted_messages[0]
        # A tool whose description was shortened is bound as its definition. The agent still runs it by name.
        tools_by_definition = dict(zip(map(encode_compact, tools), request.tools, strict=True))
        fitted_tools = [tools_by_definition.get(encode_compact(tool), tool) for tool in fitted.request["tools"]]
        request = request.override(messages=fitted_messages, tools=fitted_tools)
        if fitted.report.output_limit in (None, output_limit):
            return request
        return _set_output_limit(request, limit_field, fitted.report.output_limit)

    def _resolve_budget(self, chat_model: Any, model_name: str | None) -> Budget:
        budget = resolve_host_budget(self._budget, model_name, (chat_model.profile or {}).get("max_input_tokens"))
        if ollama_window := getattr(chat_model, "num_ctx", None):
            return replace(budget, window=min(ollama_window, budget.window or ollama_window))
        return budget


def _get_model_name(chat_model: object) -> str | None:
    names = (getattr(chat_model, name, None) for name in _MODEL_NAME_FIELDS)
    return next((name for name in names if isinstance(name, str)), None)


def _encode_tool(tool: Any) -> Json:
    """A dictionary with a `type` is either in OpenAI's form already, or one of the provider's own tools."""
    return tool if isinstance(tool, dict) and "type" in tool else convert_to_openai_tool(tool)


def _encode_tool_choice(tool_choice: object) -> object:
    if isinstance(tool_choice, bool):
        return "required" if tool_choice else None
    if isinstance(tool_choice, str) and tool_choice not in ("auto", "none", "any", "required"):
        return {"type": "function", "function": {"name": tool_choice}}
    return tool_choice


def _encode_response_format(strategy: object) -> object:
    schema = getattr(strategy, "schema", None)
    return {"type": "json_schema", "json_schema": {"schema": schema}} if isinstance(schema, dict) else schema


def _set_output_limit(request: ModelRequest[Any], field_name: str, output_limit: int | None) -> ModelRequest[Any]:
    if field_name in request.model_settings or not hasattr(request.model, field_name):
        return request.override(model_settings=request.model_settings | {field_name: output_limit})
    return request.override(model=request.model.model_copy(update={field_name: output_limit}))
