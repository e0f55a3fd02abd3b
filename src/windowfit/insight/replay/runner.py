"""Fits each call of a transcript at each budget, and bills it against a model of the prompt cache."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from windowfit import catalog, validation
from windowfit.api import fit
from windowfit.budget import Budget
from windowfit.counting import get_token_counter
from windowfit.errors import DoesNotFit, InvalidInput, InvalidSetting
from windowfit.fitting.report import Fitted
from windowfit.formats import parse_request
from windowfit.insight.replay.prompt_cache import PromptCache
from windowfit.insight.replay.results import CallResult, Replay, Series, TranscriptSummary
from windowfit.insight.replay.retention import RetentionProbe
from windowfit.insight.replay.transcript import LoggedCall, Transcript
from windowfit.messages import Prompt
from windowfit.prices import Prices

DEFAULT_BUDGETS = (32_000, 64_000, 128_000)
MAX_BUDGET_COUNT = 20


def replay_transcripts(
    transcripts: Sequence[Transcript],
    budgets: Iterable[int] = DEFAULT_BUDGETS,
    budget: Budget | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Replay:
    """Return the results of every call, uncut and with each of `budgets` as the `max_input` of `budget`.

    `progress` receives the completed and the total number of calls.
    """
    max_inputs = sorted({validation.validate_tokens("budgets", tokens) for tokens in budgets}, reverse=True)
    if len(max_inputs) > MAX_BUDGET_COUNT:
        raise InvalidSetting(f"budgets can have at most {MAX_BUDGET_COUNT} values; got {len(max_inputs):,}.")
    results: dict[int | None, list[CallResult]] = {max_input: [] for max_input in (None, *max_inputs)}
    call_count = sum(len(transcript.calls) for transcript in transcripts)
    summaries = []
    currencies: set[str] = set()
    step = 0
    for transcript in transcripts:
        summaries.append(_summarize_transcript(transcript, first_step=step + 1))
        caches = {max_input: PromptCache(transcript.unlogged_tokens) for max_input in results}
        for call in transcript.calls:
            step += 1
            with _add_step_to_error(transcript, step):
                replayer = _CallReplayer(call, transcript.unlogged_tokens, budget or Budget())
                for max_input, cache in caches.items():
                    results[max_input].append(replayer.replay_call(max_input, cache))
            if replayer.prices:
                currencies.add(replayer.prices.currency)
            if progress:
                progress(step, call_count)
    if len(currencies) > 1:
        raise InvalidSetting(f"The models are priced in {' and '.join(sorted(currencies))}. Replay them separately.")
    return Replay(
        transcripts=summaries,
        uncut=Series(None, results[None]),
        budgets=[Series(max_input, results[max_input]) for max_input in max_inputs],
        currency=min(currencies, default=None),
    )


def fit_step(transcripts: Sequence[Transcript], step: int, max_input: int, budget: Budget | None = None) -> Fitted:
    """Return the request of `step`, counted from 1, as the replay fits it into `max_input`. May raise `DoesNotFit`."""
    calls = [(transcript, call) for transcript in transcripts for call in transcript.calls]
    if not 1 <= step <= len(calls):
        raise InvalidSetting(f"step must be from 1 to {len(calls):,}, the number of calls; got {step}.")
    transcript, call = calls[step - 1]
    with _add_step_to_error(transcript, step):
        return _CallReplayer(call, transcript.unlogged_tokens, budget or Budget()).fit_request(max_input)


@contextmanager
def _add_step_to_error(transcript: Transcript, step: int) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{transcript.name}, step {step}: {error}") from None


def _summarize_transcript(transcript: Transcript, first_step: int) -> TranscriptSummary:
    return TranscriptSummary(
        name=transcript.name,
        source=transcript.source,
        models=list(dict.fromkeys(call.model for call in transcript.calls if call.model)),
        first_step=first_step,
        call_count=len(transcript.calls),
        unlogged_tokens=transcript.unlogged_tokens,
    )


class _CallReplayer:
    """Replays one call at any number of budgets."""

    def __init__(self, call: LoggedCall, unlogged_tokens: int, budget: Budget) -> None:
        self._request = call.build_request()
        self._reply = call.build_reply()
        self._unlogged_tokens = unlogged_tokens
        self._budget = budget.for_model(call.model)
        self._counter = get_token_counter(call.model, call.format.name, self._budget.tokenizer)
        self._uncut_tokens = self._counter.count_prompt(self._request.prompt).tokens
        self._output_tokens = call.billed_output_tokens
        if not self._output_tokens and call.reply_messages:
            self._output_tokens = self._counter.count_prompt(self._reply.prompt).tokens
        model = catalog.lookup(call.model or "")
        self.prices: Prices | None = self._budget.prices or (model.prices if model else None)

    def fit_request(self, max_input: int) -> Fitted:
        available_tokens = max_input - self._unlogged_tokens
        if available_tokens <= 0:
            parts = {"unlogged instructions and tools": self._unlogged_tokens}
            raise DoesNotFit(self._unlogged_tokens, max_input, parts, "Use a larger budget.", "max_input")
        request = self._request
        budget = replace(self._budget, max_input=available_tokens, models={})
        return fit(request.raw_fields, budget, api=request.api, model=request.model)

    def replay_call(self, max_input: int | None, cache: PromptCache) -> CallResult:
        """Return the result of the call at `max_input`, or uncut if that is None, and add its prompt to `cache`."""
        if max_input is None:
            return self._bill_prompt(self._request.prompt, self._uncut_tokens, cache)
        try:
            fitted = self.fit_request(max_input)
        except DoesNotFit as error:
            return replace(self.replay_call(None, cache), error=str(error))
        prompt = parse_request(fitted.request, self._request.api, self._request.model).prompt
        result = self._bill_prompt(prompt, fitted.report.input_tokens, cache)
        if not fitted.report.is_input_cut:
            return result
        user_messages, reused_lines = self._probe.measure_retention(prompt)
        return replace(result, is_cut=True, user_messages=user_messages, reused_lines=reused_lines)

    @cached_property
    def _probe(self) -> RetentionProbe:
        return RetentionProbe(self._request.prompt, self._reply.prompt.messages)

    def _bill_prompt(self, prompt: Prompt, prompt_tokens: int, cache: PromptCache) -> CallResult:
        model = self._request.model
        input_tokens = prompt_tokens + self._unlogged_tokens
        cached_tokens = min(cache.add_prompt(prompt, model, self._counter), input_tokens)
        cost = None
        if self.prices:  # Uncached input is written to the cache, at the price of input unless writes have their own.
            cost = self.prices.cost(input_tokens, self._output_tokens, cached_tokens, input_tokens - cached_tokens)
        return CallResult(
            input_tokens=input_tokens, cached_tokens=cached_tokens, output_tokens=self._output_tokens, cost=cost
        )
