"""Writes a reply that is longer than the output limit: first an outline, and then one section per request."""

import re
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from windowfit import catalog
from windowfit.budget import Budget
from windowfit.calls.stages.runner import (
    MAX_ATTEMPT_COUNT,
    StagePlan,
    StageRunner,
    StageServices,
    StageTask,
    convert_tokens_to_words,
    sum_costs,
)
from windowfit.counting import get_token_counter
from windowfit.errors import DoesNotFit
from windowfit.fitting.limits import Limits, resolve_limits
from windowfit.fitting.text.chunking import get_text_ends
from windowfit.fitting.text.markup import escape_markup, format_label, wrap_lines
from windowfit.flow import Step
from windowfit.formats.base import ParsedRequest

_MIN_RESERVE_TOKENS = 240
_MAX_RESERVE_TOKENS = 2000
# The reserve has equal shares for the outline, the current headings and the end of the previous section.
_SHARE_COUNT = 3
_MIN_SHARE_TOKENS = 30
_PROMPT_MARGIN_TOKENS = 8
_SECTION_TOKENS_PER_WORD = 2
_SPACES_PER_INDENT = 2

_OUTLINE_PROMPT = (
    "Your answer will be written in sections. For now, give only its outline: a numbered list of at most {sections} "
    "short headings, one on each line, in at most {words} words."
)
_SECTION_PROMPT = (
    "Your answer is being written in sections, from the outline above. Write only the section {headings}, in at most "
    "{words} words. Leave its heading out, and do not repeat or anticipate other sections."
)
_ITEM_NUMBER_PATTERN = r"\**(?:\d+[.)、．](?!\d)|[IVX]+\. |[一二三四五六七八九十]+、|(?:Section|Part|Chapter) \d+[:.] )"
_LIST_ITEM = re.compile(
    rf"^(?P<indent>[ \t]*)(?P<marker>#{{1,6}} +(?:{_ITEM_NUMBER_PATTERN})?|{_ITEM_NUMBER_PATTERN}|[-*•] )"
    r"(?P<heading>.+)",
    re.MULTILINE,
)


class _ListLevel(NamedTuple):
    indent_depth: int
    heading_depth: int
    is_bullet: bool


def get_outline_reserve(limits: Limits) -> int:
    """Return the input tokens to reserve for the outline and for the end of the previous section."""
    return min(max(limits.input // 3, _MIN_RESERVE_TOKENS), _MAX_RESERVE_TOKENS)


class OutlineWriter:
    """Plans and writes the reply to `request`. Raise `DoesNotFit` if it leaves too few tokens for an outline.

    `request` is already fitted, less `get_outline_reserve`. Every request starts with it, so providers can cache it.
    """

    def __init__(self, request: ParsedRequest, budget: Budget) -> None:
        budget = budget.for_model(request.model)
        limits = replace(resolve_limits(request, budget), writes_output=True)
        self._request = request.with_output_limit(limits.output)
        self._counter = get_token_counter(request.model, request.api, budget.tokenizer)
        self._max_section_count = budget.max_rounds
        answer_tokens = limits.output - _estimate_thinking_tokens(request, limits.output)
        self._max_words = answer_tokens // _SECTION_TOKENS_PER_WORD

        minimal_request = self._build_section_request([""], [""], "…", self._max_words)
        base_tokens = self._counter.count_prompt(minimal_request.prompt).upper + _PROMPT_MARGIN_TOKENS
        self._share_tokens = min(limits.input - base_tokens, _MAX_RESERVE_TOKENS) // _SHARE_COUNT
        if self._share_tokens < _MIN_SHARE_TOKENS:
            needed_tokens = base_tokens + _SHARE_COUNT * _MIN_SHARE_TOKENS
            hint = "That leaves too few tokens for an outline. Shorten the request, or raise the budget."
            raise DoesNotFit(needed_tokens, limits.input, self._counter.count_prompt(request.prompt).sections, hint)
        call_count = 1 + self._max_section_count
        max_call_count = MAX_ATTEMPT_COUNT * call_count
        call_cost = limits.get_worst_cost(base_tokens + _SHARE_COUNT * self._share_tokens)
        self.plan = StagePlan(
            "Writing from an outline", call_count, max_call_count, sum_costs([call_cost] * max_call_count)
        )

    def write_sections(self, services: StageServices) -> Generator[Step | str, Any]:
        """Yield steps, and between them the text of each section once it is finished."""
        runner = StageRunner(services, self.plan, self._counter)
        outline_task = StageTask(
            description="the outline",
            build_request=self._build_outline_request,
            max_words=min(convert_tokens_to_words(self._share_tokens), self._max_words),
            max_tokens=self._share_tokens,
        )
        headings = _parse_headings((yield from runner.run_task(outline_task)))
        section_count = min(len(headings), self._max_section_count)
        runner.set_remaining_steps(section_count)

        tasks = [outline_task]
        previous_ending = ""
        for index in range(section_count):
            # If there are too many headings, adjacent ones share a section.
            start = index * len(headings) // section_count
            stop = (index + 1) * len(headings) // section_count
            section_headings = headings[start:stop]
            build_request = partial(self._build_section_request, headings, section_headings, previous_ending)
            task = StageTask(f"section {index + 1} of {section_count}", build_request, self._max_words)
            tasks.append(task)
            text = _remove_heading((yield from runner.run_task(task)), section_headings[0])
            separator = "\n\n" if index else ""
            yield f"{separator}## {'; '.join(section_headings)}\n\n{text}"
            _, previous_ending = get_text_ends(escape_markup(text), self._share_tokens, self._counter.count_upper_bound)
        for task in tasks:  # The reply is complete, so the same request must produce a new one.
            yield from services.save_state(task.compute_state_key(services.server), None)

    def _build_outline_request(self, max_words: int) -> ParsedRequest:
        prompt = _OUTLINE_PROMPT.format(sections=self._max_section_count, words=max_words)
        return self._request.build_continuation(note=prompt)

    def _build_section_request(
        self, headings: Sequence[str], section_headings: Sequence[str], previous_ending: str, max_words: int
    ) -> ParsedRequest:
        lines = [format_label("your outline"), escape_markup("\n".join(headings))]
        if previous_ending:
            lines += [format_label("the end of your last section"), previous_ending]
        prompt = _SECTION_PROMPT.format(headings=f'"{"; ".join(section_headings)}"', words=max_words)
        return self._request.build_continuation(note=wrap_lines("earlier_conversation", lines) + "\n\n" + prompt)


def _estimate_thinking_tokens(request: ParsedRequest, output_limit: int) -> int:
    """Return the thinking budget, up to three quarters of `output_limit`, or half of it for a model that reasons."""
    thinking_tokens = min(max(request.prompt.thinking_budget or 0, 0), output_limit * 3 // 4)
    if thinking_tokens:
        return thinking_tokens
    catalog_entry = catalog.lookup(request.model) if request.model else None
    return output_limit // 2 if request.prompt.is_thinking_enabled or (catalog_entry and catalog_entry.reasons) else 0


def _parse_headings(outline: str) -> list[str]:
    """Return the distinct items of the outermost list in `outline`, or else its lines."""
    items = list(_LIST_ITEM.finditer(outline))
    levels = [_get_list_level(item) for item in items]
    has_title = len(items) > 1 and levels[0].heading_depth > 0 and levels[0] not in levels[1:]
    if has_title:
        del items[0], levels[0]
    headings = [item["heading"] for item, level in zip(items, levels, strict=True) if level == levels[0]]
    plain_headings = filter(None, map(_strip_markup, headings or outline.splitlines()))
    return list(dict.fromkeys(plain_headings)) or [outline]


def _get_list_level(item: re.Match[str]) -> _ListLevel:
    return _ListLevel(
        indent_depth=len(item["indent"]) // _SPACES_PER_INDENT,
        heading_depth=item["marker"].count("#"),
        is_bullet=item["marker"] in ("- ", "* ", "• "),
    )


def _strip_markup(heading: str) -> str:
    return heading.replace("**", "").strip(" \t\r#:：")


def _remove_heading(text: str, heading: str) -> str:
    """Return `text` without a first line that is `heading`. Models often write it although they are told not to."""
    first_line, _, remainder = text.partition("\n")
    item = _LIST_ITEM.match(first_line)
    is_heading = _strip_markup(item["heading"] if item else first_line).casefold() == heading.casefold()
    return remainder.strip() if is_heading and remainder else text
