"""The interface of a summariser: a function that sends a prompt to a model, and that model's limits."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.counting import TokenCounter, get_token_counter
from windowfit.errors import InvalidSetting
from windowfit.fitting.limits import Limits, resolve_limits
from windowfit.flow import Blocking, Flow
from windowfit.formats import DEFAULT_FORMAT
from windowfit.formats.response import ResponseParser

_MAX_REASONING_TOKENS = 4000
_REASONING_WINDOW_DIVISOR = 4


@dataclass(frozen=True, slots=True)
class SummaryResponse:
    """The text that a summariser returned, and the usage that its provider reported."""

    text: str
    is_complete: bool = True
    """False if the response was cut off or filtered."""
    input_tokens: int | None = None
    output_tokens: int | None = None

    @classmethod
    def from_parser(cls, parser: ResponseParser) -> SummaryResponse:
        """Return the response that `parser` has read."""
        is_complete = parser.stop_reason == "stop"
        if not parser.usage:
            return cls(parser.text, is_complete)
        return cls(parser.text, is_complete, parser.usage.input_tokens, parser.usage.output_tokens)


@dataclass(frozen=True, slots=True)
class Summarizer:
    """Calls `write(prompt, max_tokens)`, which returns a string or a `SummaryResponse`.

    `write` may be async, and may take only the prompt. `model` selects the window, tokenizer and prices, and `budget`
    supplies those that the catalogue lacks. Without either, those of the fitted request apply.
    """

    write: Callable[..., Any]
    model: str | None = None
    budget: Budget | None = None

    def __post_init__(self) -> None:
        if not callable(self.write):
            raise InvalidSetting(
                f"`summarize` must be a function, or `summarizer(client, model)`; got {type(self.write).__name__}."
            )

    def __call__(self, prompt: str, max_tokens: int) -> Any:
        try:
            inspect.signature(self.write, annotation_format=Format.STRING).bind(prompt, max_tokens)
        except TypeError, ValueError:
            return self.write(prompt)
        return self.write(prompt, max_tokens)

    def resolve_model_limits(self) -> tuple[Limits, TokenCounter]:
        """Return the limits and the token counter of `model`. Raise `InvalidSetting` if its window is unknown."""
        budget = (self.budget or Budget()).for_model(self.model)
        try:
            empty_request = DEFAULT_FORMAT.parse_request({DEFAULT_FORMAT.messages_key: []}, self.model)
            limits = resolve_limits(empty_request, budget)
        except InvalidSetting as error:
            raise InvalidSetting(f"In the summariser's own Budget: {error}") from None
        return limits, get_token_counter(self.model, DEFAULT_FORMAT.name, budget.tokenizer)


def get_reasoning_allowance(model: str | None, window: int) -> int:
    """Return the tokens to add to the output limit of an auxiliary request, because reasoning counts against it."""
    model_info = catalog.lookup(model) if model else None
    if model_info and model_info.reasons:
        return min(_MAX_REASONING_TOKENS, window // _REASONING_WINDOW_DIVISOR)
    return 0


def call_function(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Flow[Any]:
    """Return the result of a synchronous function, an async function or a flow. None of them blocks an event loop."""
    result = yield Blocking(partial(function, *args, **kwargs))
    if inspect.isgenerator(result):
        return (yield from result)
    if inspect.isawaitable(result):
        return (yield lambda: result)
    return result
