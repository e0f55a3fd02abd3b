"""A callback for LiteLLM's proxy and router, which fits each request to the deployment that was chosen for it."""

from asyncio import to_thread
from collections.abc import Callable
from typing import Any

from litellm.exceptions import BadRequestError, ContextWindowExceededError
from litellm.integrations.custom_logger import CustomLogger

from windowfit.api import fit
from windowfit.budget import Budget
from windowfit.errors import DoesNotFit, WindowfitError
from windowfit.fitting.report import Fitted, Report
from windowfit.formats.json_fields import Json
from windowfit.integrations.budgets import resolve_host_budget, validate_host_budget

_API_BY_CALL_TYPE = {"acompletion": "openai-chat", "aresponses": "openai-responses", "anthropic_messages": "anthropic"}


class FitCallback(CustomLogger):  # type: ignore[misc]
    """Fits Chat Completions, Responses and Messages requests into `budget`. `on_report` receives each report."""

    def __init__(self, budget: Budget | None = None, *, on_report: Callable[[Report], object] | None = None) -> None:
        super().__init__()
        self._budget = validate_host_budget(budget)
        self._on_report = on_report

    async def async_pre_call_deployment_hook(self, kwargs: Json, call_type: Any) -> Json | None:
        """Return the fitted arguments of a call, or None to leave them unchanged."""
        api = _API_BY_CALL_TYPE.get(getattr(call_type, "value", ""))
        if api is None:
            return None
        fitted = await to_thread(self._fit_arguments, kwargs, api)
        if self._on_report:
            self._on_report(fitted.report)
        return fitted.request if fitted.changed else None

    def _fit_arguments(self, arguments: Json, api: str) -> Fitted:
        model = arguments.get("model")
        max_input_tokens = (arguments.get("model_info") or {}).get("max_input_tokens")
        try:
            return fit(arguments, resolve_host_budget(self._budget, model, max_input_tokens), api=api)
        except WindowfitError as error:
            # The router tries its `context_window_fallbacks` after the first of these errors.
            error_class = ContextWindowExceededError if isinstance(error, DoesNotFit) else BadRequestError
            raise error_class(str(error), model=model, llm_provider="windowfit") from error


callback = FitCallback()
"""The callback with the default budget, for `litellm_settings.callbacks`."""
