"""Counts for an open model whose tokenizer and chat template are available."""

from collections.abc import Callable
from dataclasses import replace
from math import ceil

from windowfit.counting.counter import TextCounts, TokenCounter
from windowfit.counting.families import ModelFamily
from windowfit.counting.size import CountAccumulator, Size
from windowfit.messages import Message, Prompt

_PROBE_TEXT = "a"
_PROBE_QUESTION = Message("user", (_PROBE_TEXT,))
_PROBE_ANSWER = Message("assistant", (_PROBE_TEXT,))
_NO_TEMPLATE_NOTE = "The tokenizer has no chat template that takes these messages, so framing is estimated."


class TemplateTokenCounter(TokenCounter):
    """Takes the total from a chat template. Sections and turns are estimates: a template renders only whole prompts.

    `count_rendered(prompt)` returns the token count of the rendered prompt, or None if the template rejects it.
    """

    is_additive = False

    def __init__(
        self, family: ModelFamily, text_counts: TextCounts, count_rendered: Callable[[Prompt], int | None]
    ) -> None:
        one_message_tokens = count_rendered(Prompt("openai-chat", [_PROBE_QUESTION]))
        three_message_tokens = count_rendered(Prompt("openai-chat", [_PROBE_QUESTION, _PROBE_ANSWER, _PROBE_QUESTION]))
        if one_message_tokens is not None and three_message_tokens is not None:
            framing_tokens = ceil((three_message_tokens - one_message_tokens) / 2 - text_counts[_PROBE_TEXT])
            overheads = replace(family.overheads, system=framing_tokens, user=framing_tokens, assistant=framing_tokens)
            family = replace(family, overheads=overheads)
        super().__init__(family, text_counts)
        self._count_rendered = count_rendered

    def _build_size(self, prompt: Prompt, sections: dict[str, float], accumulator: CountAccumulator) -> Size:
        rendered_tokens = self._count_rendered(prompt)
        if rendered_tokens is None:
            accumulator.notes += (_NO_TEMPLATE_NOTE,)
            return super()._build_size(prompt, sections, accumulator)
        # A template has no slot for these parts.
        rendered_tokens += sum(self.count_estimate(part) for part in prompt.extra_parts if isinstance(part, str))
        total = rendered_tokens + round(accumulator.attachment_tokens)
        if prompt.tools and (tool_tokens := self._count_rendered_tools(prompt)) is not None:
            sections["tools"] = tool_tokens

        # The history is the remainder, so that the sections sum to the total.
        sections["history"] = 0
        scale = min(total / max(sum(sections.values()), 1), 1)
        scaled_sections = {name: int(tokens * scale) for name, tokens in sections.items()}
        scaled_sections["history"] = total - sum(scaled_sections.values())
        return Size(
            tokens=total,
            upper=rendered_tokens + ceil(accumulator.attachment_upper_bound),
            exact=not (accumulator.attachment_upper_bound or prompt.server_input_fields or prompt.extra_parts),
            sections=scaled_sections,
            notes=accumulator.notes,
        )

    def _count_rendered_tools(self, prompt: Prompt) -> int | None:
        """Return the tokens that the tools add. Some templates ignore them, and others add long instructions."""
        probe = Prompt(prompt.api, [_PROBE_QUESTION])
        tokens_with_tools = self._count_rendered(replace(probe, tools=prompt.tools))
        tokens_without_tools = self._count_rendered(probe)
        if tokens_with_tools is None or tokens_without_tools is None:
            return None
        return max(tokens_with_tools - tokens_without_tools, 0)
