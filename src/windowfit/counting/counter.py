"""Counts a request: its text, and the framing that the provider adds around the text."""

import json
import re
from collections.abc import Sequence
from math import ceil

from windowfit.cache import MemoizingCache
from windowfit.counting import schemas
from windowfit.counting.builtin_tools import get_hidden_instructions
from windowfit.counting.families import ModelFamily
from windowfit.counting.size import CountAccumulator, Size
from windowfit.counting.vocabulary import MAX_CHUNK_CHARACTERS
from windowfit.messages import Media, Message, Opaque, Prompt, Reasoning, Schema, Tool, ToolCall, ToolResult

type TextCounts = MemoizingCache[str, float]
"""The estimated token count of any text, without framing."""

# The punctuation around a tool of which the model reads only the name and the description.
_LISTING_FRAMING_TOKENS = 4
# Covers a separator between two parts of a message, or a change in tokenisation at their boundary.
_PART_BOUNDARY_TOKENS = 2
# Each definition beyond this number adds `Overheads.extra_tool_margin`.
_TOOL_COUNT_WITHOUT_MARGIN = 3
# The model reads the decrypted text of an encrypted field, such as that of a compaction item.
_ENCRYPTED_TOKENS_PER_CHARACTER = 0.2
_ENCRYPTED_MARGIN_TOKENS_PER_CHARACTER = 0.1
_MAX_CHARACTERS_PER_TOKEN = 128


def count_lower_bound(text: str) -> int:
    """Return a lower bound on any real tokenizer's count of `text`. Use it to skip counting text that cannot fit."""
    bound_from_length = len(text) // _MAX_CHARACTERS_PER_TOKEN
    if "  " in text:  # A run of spaces can be a single token.
        return bound_from_length
    return max(bound_from_length, text.count(" ") // 2)


def _count_arguments(arguments: str) -> int:
    """Return the number of keys in the JSON object `arguments`, or 1 if it is not a JSON object."""
    try:
        parsed = json.loads(arguments)
    except ValueError, RecursionError:
        return 1
    return len(parsed) if isinstance(parsed, dict) else 1


def _is_split_after_newline(text: str) -> bool:
    """Return whether tiktoken splits between a line break and `text`. Leading whitespace or a slash prevents that."""
    return bool(text) and not text[0].isspace() and text[0] != "/"


def _strip_encrypted_fields(block_json: str) -> tuple[str, int]:
    """Return `block_json` without its `encrypted_*` fields, and the number of characters removed."""
    plain_text = re.sub(r'"encrypted_\w+":"[^"]*"', "", block_json)
    return plain_text, len(block_json) - len(plain_text)


_argument_counts = MemoizingCache(_count_arguments)
_stripped_blocks = MemoizingCache(_strip_encrypted_fields)


class TokenCounter:
    """Counts tokens for one model family.

    `count_prompt(prompt).upper` is at most a constant plus `count_turn` of each turn and `count_tool` of each tool.

    `can_sum_lines` says that the tokenizer splits at line breaks as tiktoken does, which `join_lines` relies on.
    Subclasses describe another rendering by overriding `_build_size` and the methods after it.
    """

    is_additive = True
    """Whether a request's count is at least about the sum of its turns, so that a subset can prove it too large."""

    def __init__(self, family: ModelFamily, text_counts: TextCounts, can_sum_lines: bool = False) -> None:
        self._family = family
        self._text_counts = text_counts
        self._can_sum_lines = can_sum_lines
        self._overheads = family.overheads
        self._error_factor = family.overheads.error_factor
        self._framing_tokens = {
            "system": family.overheads.system,
            "user": family.overheads.user,
            "assistant": family.overheads.assistant,
            "tool": family.overheads.user,
        }

    def count_estimate(self, text: str) -> int:
        """Return the expected token count of `text`, without message framing."""
        return round(self._text_counts[text])

    def count_upper_bound(self, text: str) -> int:
        """Return the count of `text` with the error margin. Compare this with a budget."""
        return ceil(self._text_counts[text] * self._error_factor)

    def count_turn(self, messages: Sequence[Message], is_current: bool) -> int:
        """Return the upper bound of the messages of one turn. `is_current` says that they follow the question."""
        return ceil(self.count_running_totals(messages, is_current)[-1])

    def count_running_totals(self, messages: Sequence[Message], is_current: bool) -> list[float]:
        """Return the upper bound of `messages[:end]` for each `end` from 0 to `len(messages)`."""
        running_totals = [0.0]
        self._count_messages(messages, is_current, CountAccumulator(), running_totals)
        return running_totals

    def count_tool(self, tool: Tool) -> int:
        """Return the upper bound of the definition of `tool`, without the preamble that all tools share."""
        accumulator = CountAccumulator()
        tokens = self._count_definition(tool, accumulator)
        if not tokens:
            return 0
        return ceil(tokens * self._error_factor + accumulator.error_margin + self._overheads.extra_tool_margin)

    def join_lines(self, pieces: Sequence[str]) -> str:
        """Return `pieces` joined by line breaks, and cache its count without tokenising cached pieces again."""
        joined = "\n".join(pieces)
        if (
            self._can_sum_lines
            and len(pieces) > 1
            and len(joined) <= MAX_CHUNK_CHARACTERS
            and joined not in self._text_counts
        ):
            self._text_counts.put(joined, self._sum_lines(pieces))
        return joined

    def count_text(self, text: str) -> Size:
        """Return the `Size` of `text`, without message framing."""
        tokens = self.count_estimate(text)
        return Size(tokens, self.count_upper_bound(text), exact=self._error_factor == 1, sections={"text": tokens})

    def count_prompt(self, prompt: Prompt) -> Size:
        """Return the `Size` of a whole request. The question is its last user message."""
        messages = prompt.messages
        accumulator = CountAccumulator()
        accumulator.media_detail = prompt.media_detail
        for field in prompt.server_input_fields:
            accumulator.notes += (f"Input that the server holds (`{field}`) counts as zero.",)

        question_index = len(messages) - 1
        while question_index >= 0 and messages[question_index].role != "user":
            question_index -= 1
        total = self._count_messages(messages[question_index : question_index + 1], False, accumulator)
        question_tokens = total - accumulator.result_tokens
        earlier_tokens = self._count_messages(messages[: max(question_index, 0)], False, accumulator)
        later_tokens = self._count_messages(messages[question_index + 1 :], True, accumulator)
        total += earlier_tokens + later_tokens
        total += self._overheads.base + (self._overheads.thinking if prompt.is_thinking_enabled else 0)

        instruction_tokens = self._count_instructions(prompt)
        if prompt.extra_parts:
            accumulator.is_plain_text = False
            instruction_tokens += self._count_parts(prompt.extra_parts, accumulator)
        sections = {
            "instructions": accumulator.instruction_tokens + instruction_tokens,
            "tools": self._count_tools(prompt, accumulator) if prompt.tools else 0,
            "response_format": self._count_response_format(prompt, prompt.schema, accumulator) if prompt.schema else 0,
            "history": total - question_tokens - accumulator.instruction_tokens - accumulator.result_tokens,
            "tool_results": accumulator.result_tokens,
            "question": question_tokens,
        }
        return self._build_size(prompt, sections, accumulator)

    def _sum_lines(self, pieces: Sequence[str]) -> float:
        """Return the count of `pieces` joined by line breaks, as a sum over segments that tokenise independently."""
        total = 0.0
        segment = pieces[0]
        newlines = "\n"
        for piece in pieces[1:]:
            if not piece:
                newlines += "\n"
                continue
            if _is_split_after_newline(piece):
                total += self._count_with_newlines(segment, newlines)
                segment = piece
            else:
                segment += newlines + piece
            newlines = "\n"
        return total + self._count_with_newlines(segment, newlines.removesuffix("\n"))

    def _count_with_newlines(self, text: str, newlines: str) -> float:
        """Return the count of `text + newlines`. The line breaks can change the tokens of the last line only."""
        text_counts = self._text_counts
        if newlines and text in text_counts:
            _, _, last_line = text.rpartition("\n")
            if _is_split_after_newline(last_line):
                return text_counts[text] - text_counts[last_line] + text_counts[last_line + newlines]
        return text_counts[text + newlines]

    def _count_instructions(self, prompt: Prompt) -> float:
        """Return the estimate of the request's instructions, and of those that the provider adds for its features."""
        overheads = self._overheads
        tokens = 0.0
        if prompt.instructions:
            tokens += overheads.system + sum([self._text_counts[text] for text in prompt.instructions])
        if prompt.is_citing_enabled:
            tokens += overheads.citations
        if prompt.has_task_budget:
            tokens += overheads.task_budget
        return tokens

    def _count_messages(
        self,
        messages: Sequence[Message],
        is_current: bool,
        accumulator: CountAccumulator,
        running_totals: list[float] | None = None,
    ) -> float:
        """Return the estimate of `messages`. Append the upper bound after each message to `running_totals`."""
        text_counts = self._text_counts
        framing_tokens = self._framing_tokens
        error_factor = self._error_factor
        total = 0.0
        for index, message in enumerate(messages):
            parts = message.parts
            if len(parts) == 1 and type(text := parts[0]) is str:
                tokens = text_counts[text] + framing_tokens[message.role]
            else:
                tokens = self._count_structured_message(messages, index, is_current, accumulator)
            if message.name and message.role != "tool":
                tokens += text_counts[message.name] + 1  # One token separates the name from the role.
            total += tokens
            if message.role == "system":
                accumulator.instruction_tokens += tokens
            if running_totals:
                running_totals.append(total * error_factor + accumulator.error_margin)
        return total

    def _count_structured_message(
        self, messages: Sequence[Message], index: int, is_current: bool, accumulator: CountAccumulator
    ) -> float:
        """Return the estimate of `messages[index]`, which is not a single text. Calls and results frame themselves."""
        message = messages[index]
        if not message.is_rendered:
            return 0
        overheads = self._overheads
        text_counts = self._text_counts
        total = 0.0
        content_part_count = 0
        calls: list[ToolCall] = []
        accumulator.is_plain_text = False
        for part in message.parts:
            if type(part) is ToolCall:
                total += self._count_call(part, accumulator)
                accumulator.error_margin += overheads.call_margin
                calls.append(part)
            elif type(part) is ToolResult:
                tokens = self._count_parts(part.content, accumulator)
                accumulator.result_tokens += tokens
                if len(part.content) > 1:
                    accumulator.error_margin += _PART_BOUNDARY_TOKENS * (len(part.content) - 1)
                total += tokens + overheads.result
            elif type(part) is Reasoning:
                total += self._count_reasoning(part, is_current, accumulator)
            elif part and isinstance(part, str | Media | Opaque):
                total += text_counts[part] if isinstance(part, str) else self._count_block(part, accumulator)
                content_part_count += 1
        if len(calls) > 1:
            total += self._count_parallel_overhead(calls, messages, index, accumulator)
        if content_part_count or not any(message.parts):
            total += self._framing_tokens[message.role]
        if content_part_count > 1:
            accumulator.error_margin += _PART_BOUNDARY_TOKENS * (content_part_count - 1)
        return total

    def _count_parts(self, parts: Sequence[str | Media | Opaque], accumulator: CountAccumulator) -> float:
        tokens = 0.0
        for part in parts:
            tokens += self._text_counts[part] if isinstance(part, str) else self._count_block(part, accumulator)
        return tokens

    def _count_block(self, block: Media | Opaque, accumulator: CountAccumulator) -> float:
        if isinstance(block, Media):
            return self._count_attachment(block, accumulator)
        plain_text, encrypted_length = _stripped_blocks[block.text]
        accumulator.error_margin += encrypted_length * _ENCRYPTED_MARGIN_TOKENS_PER_CHARACTER
        tokens = self._text_counts[plain_text] + encrypted_length * _ENCRYPTED_TOKENS_PER_CHARACTER
        return tokens + self._count_parts(block.embedded_parts, accumulator)

    def _count_attachment(self, media: Media, accumulator: CountAccumulator) -> float:
        from windowfit.counting.attachments import measure_attachment

        size = measure_attachment(media, self._family.media_rates, accumulator.media_detail)
        text_tokens = sum([self._text_counts[text] for text in (size.text, media.caption) if text])
        accumulator.error_margin += size.upper_bound - size.tokens * self._error_factor + _PART_BOUNDARY_TOKENS
        accumulator.attachment_tokens += size.tokens + text_tokens
        accumulator.attachment_upper_bound += size.upper_bound + text_tokens
        if size.note and size.note not in accumulator.notes:
            accumulator.notes += (size.note,)
        return size.tokens + text_tokens

    def _count_reasoning(self, reasoning: Reasoning, is_current: bool, accumulator: CountAccumulator) -> float:
        """Return the larger of the estimates from the text, which may be a summary, and from the encrypted content."""
        overheads = self._overheads
        retention = "kept" if is_current else reasoning.retention or overheads.old_reasoning
        if retention == "dropped":
            return self._text_counts[reasoning.text] if overheads.reasoning_billing == "text" else 0
        text_tokens = self._text_counts[reasoning.text] if overheads.reasoning_billing != "free" else 0
        encrypted_length = max(len(reasoning.encrypted_content) - overheads.envelope_characters, 0)
        tokens = max(text_tokens, encrypted_length * overheads.encrypted_rate) if retention == "kept" else 0
        max_tokens = max(text_tokens, encrypted_length * overheads.max_encrypted_rate)
        accumulator.error_margin += (max_tokens - tokens) * self._error_factor
        return tokens

    def _count_tools(self, prompt: Prompt, accumulator: CountAccumulator) -> float:
        accumulator.is_plain_text = False
        loaded_count = len([tool for tool in prompt.tools if not tool.is_deferred])
        extra_count = max(loaded_count - _TOOL_COUNT_WITHOUT_MARGIN, 0)
        accumulator.error_margin += self._overheads.tools_margin + self._overheads.extra_tool_margin * extra_count
        return self._count_preamble(prompt) + sum([self._count_definition(tool, accumulator) for tool in prompt.tools])

    def _count_definition(self, tool: Tool, accumulator: CountAccumulator) -> float:
        if tool.is_deferred:
            return self._count_listing(tool) if tool.is_listed else 0
        if tool.kind == "function":
            tokens = self._count_function(tool)
        elif tool.kind == "namespace":
            tokens = self._count_listing(tool)
            tokens += sum([self._count_definition(member, accumulator) for member in tool.members])
        else:
            block = tool.block or Opaque(tool.kind, schemas.render_json(tool.name, "", tool.source))
            tokens = self._count_block(block, accumulator)
            tokens += self._count_hidden_instructions(tool, accumulator)
        accumulator.error_margin += tokens * self._overheads.definition_margin_ratio
        return self._overheads.definition + tokens

    def _count_listing(self, tool: Tool) -> float:
        return self._text_counts[tool.name] + self._text_counts[tool.description] + _LISTING_FRAMING_TOKENS

    def _count_hidden_instructions(self, tool: Tool, accumulator: CountAccumulator) -> float:
        # Gemini, which has the outline layout, bills its built-in tools separately from the prompt.
        if self._family.tool_layout == "outline":
            return 0
        instructions = get_hidden_instructions(tool.kind, is_claude=self._family.vocabulary.startswith("claude"))
        accumulator.error_margin += instructions.margin_tokens
        if instructions.note:
            accumulator.notes += (instructions.note.format(kind=tool.kind),)
        return instructions.tokens

    def _build_size(self, prompt: Prompt, sections: dict[str, float], accumulator: CountAccumulator) -> Size:
        """Return the `Size` of `prompt`, given the unrounded estimate of each section."""
        rounded_sections = {name: round(tokens) for name, tokens in sections.items()}
        estimate = sum(rounded_sections.values())
        scaled_total = sum(sections.values()) * self._error_factor
        upper = max(ceil(scaled_total + accumulator.error_margin + self._overheads.base_margin), estimate)
        is_exact = (
            self._family.is_verified and accumulator.is_plain_text and not accumulator.notes and upper == estimate
        )
        return Size(estimate, upper, exact=is_exact, sections=rounded_sections, notes=accumulator.notes)

    def _count_function(self, tool: Tool) -> float:
        """Return the estimate of a function definition, without `Overheads.definition`."""
        if self._family.tool_layout != "outline":
            return self._text_counts[schemas.render_json(tool.name, tool.description, tool.parameters)]
        outline = schemas.render_outline(tool.name, tool.description, tool.parameters)
        return (
            self._text_counts[outline.text]
            + self._overheads.schema_property * outline.property_count
            + self._overheads.nested_object * outline.nested_object_count
        )

    def _count_preamble(self, prompt: Prompt) -> float:
        """Return the tokens that a request with tools has once, in addition to the definitions."""
        if prompt.tool_choice in ("required", "named"):
            return self._overheads.preamble + self._overheads.forced_call
        return self._overheads.preamble

    def _count_call(self, call: ToolCall, accumulator: CountAccumulator) -> float:
        """Return the estimate of `call`, with its framing."""
        overheads = self._overheads
        tokens = overheads.call + self._text_counts[call.name] + self._text_counts[call.arguments]
        if overheads.argument:
            tokens += overheads.argument * _argument_counts[call.arguments]
        return tokens

    def _count_parallel_overhead(
        self, calls: list[ToolCall], messages: Sequence[Message], index: int, accumulator: CountAccumulator
    ) -> float:
        """Return the change in the count of `calls` and their results from being parallel, in `messages[index]`."""
        return self._overheads.parallel_call * (len(calls) - 1)

    def _count_response_format(self, prompt: Prompt, schema: Schema, accumulator: CountAccumulator) -> float:
        """Return the estimate of the response `schema`, with its preamble."""
        tokens = self._text_counts[schemas.render_json(schema.name, schema.description, schema.schema)]
        accumulator.error_margin += tokens * self._overheads.schema_margin_ratio
        return self._overheads.schema + tokens * self._overheads.schema_scale
