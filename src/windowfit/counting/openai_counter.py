"""Counts tools, calls and response schemas as OpenAI renders them for its models. See docs/counting.md."""

from collections.abc import Sequence

from windowfit.cache import MemoizingCache
from windowfit.counting import schemas
from windowfit.counting.counter import TokenCounter
from windowfit.counting.size import CountAccumulator
from windowfit.messages import Message, Prompt, Schema, Tool, ToolCall, ToolResult

_EMPTY_NAMESPACE = "# Tools\n\n## functions\n\nnamespace functions {};\n\n} // namespace functions"
# Added by `parallel_tool_calls: false` to a gpt-5 request in the Responses API.
_SERIAL_CALLS_TOKENS = 78
# Appending to the system message can change only its last tokens.
_SYSTEM_SUFFIX_CHARACTERS = 32
_SCHEMA_NAME_FRAMING_TOKENS = 2


def _render_parallel_calls(calls: tuple[tuple[str, str], ...]) -> str:
    """Return the arguments of the single call that represents `calls`, which are (name, arguments) pairs."""
    tool_uses = ",".join(
        f'{{"recipient_name":"functions.{name}","parameters":{_compact_arguments[arguments]}}}'
        for name, arguments in calls
    )
    return f'{{"tool_uses":[{tool_uses}]}}'


_compact_arguments = MemoizingCache(schemas.minify_json)
_rendered_calls = MemoizingCache(_render_parallel_calls)
_rendered_results: MemoizingCache[tuple[str, ...], str] = MemoizingCache(schemas.encode_spaced_json)


def _get_last_system_part(prompt: Prompt) -> object:
    """Return the last part of the instructions, or else of a leading system message, or else None."""
    if prompt.instructions:
        return prompt.instructions[-1]
    if prompt.messages and prompt.messages[0].role == "system" and prompt.messages[0].parts:
        return prompt.messages[0].parts[-1]
    return None


class OpenAITokenCounter(TokenCounter):
    """Counts for the `gpt-4` and `gpt-5` tool layouts, in which functions are TypeScript declarations."""

    def _count_function(self, tool: Tool) -> float:
        return self._text_counts[schemas.render_typescript(tool.name, tool.description, tool.parameters)]

    def _count_preamble(self, prompt: Prompt) -> float:
        overheads = self._overheads
        tokens = overheads.preamble + self._text_counts[_EMPTY_NAMESPACE]
        if self._family.tool_layout == "gpt-4":
            tokens += self._count_section_framing(prompt)
        else:
            if not prompt.tools[0].description:
                tokens -= 1
            if prompt.api == "openai-responses" and not prompt.can_call_in_parallel:
                tokens += _SERIAL_CALLS_TOKENS
        if overheads.forced_call and prompt.tool_choice == "named" and prompt.referenced_tool_names:
            tokens += overheads.forced_call + 2 * self._text_counts[prompt.referenced_tool_names[0]]
        return tokens

    def _count_section_framing(self, prompt: Prompt) -> float:
        """Return the overhead of appending a section to the system message, or of adding a message for it."""
        system_part = _get_last_system_part(prompt)
        if not isinstance(system_part, str):
            return self._overheads.system if prompt.api == "openai-chat" else 0
        suffix = system_part[-_SYSTEM_SUFFIX_CHARACTERS:]
        return self._text_counts[suffix + "\n\n"] - self._text_counts[suffix]

    def _count_call(self, call: ToolCall, accumulator: CountAccumulator) -> float:
        text_counts = self._text_counts
        argument_tokens = text_counts[_compact_arguments[call.arguments]]
        accumulator.error_margin += max(text_counts[call.arguments] - argument_tokens, 0)
        framing_tokens = self._overheads.call + (self._overheads.stored_call if call.is_stored else 0)
        return framing_tokens + text_counts["functions." + call.name] + text_counts[call.name] + argument_tokens

    def _count_parallel_overhead(
        self, calls: list[ToolCall], messages: Sequence[Message], index: int, accumulator: CountAccumulator
    ) -> float:
        """Chat Completions merges parallel calls into one call, and their results into one escaped JSON list."""
        overheads = self._overheads
        if not overheads.parallel_call:
            return 0
        text_counts = self._text_counts
        result_messages = messages[index + 1 : index + 1 + len(calls)]
        results = [part for message in result_messages for part in message.parts if type(part) is ToolResult]
        outputs = tuple([item for result in results for item in result.content if type(item) is str])

        separate_tokens = sum([self._count_call(call, CountAccumulator()) for call in calls])
        separate_tokens += sum([text_counts[output] for output in outputs])
        merged_call = _rendered_calls[tuple([(call.name, call.arguments) for call in calls])]
        merged_tokens = overheads.parallel_call + text_counts[merged_call] + text_counts[_rendered_results[outputs]]
        difference = merged_tokens - separate_tokens - overheads.result * len(results)
        accumulator.error_margin += max(-difference, 0)
        return difference

    def _count_response_format(self, prompt: Prompt, schema: Schema, accumulator: CountAccumulator) -> float:
        accumulator.is_plain_text = False
        tokens = self._text_counts[schemas.render_response_format(schema.name, schema.description, schema.schema)]
        accumulator.error_margin += tokens * self._overheads.schema_margin_ratio
        if prompt.tools:
            return tokens + 1  # The schema follows the tools section, after a separator.
        tokens += self._overheads.schema + self._count_section_framing(prompt)
        if self._family.tool_layout == "gpt-4" and prompt.api == "openai-chat":
            # The schema's name is counted once for each assistant message, and once for the new reply.
            reply_count = 1 + len([message for message in prompt.messages if message.role == "assistant"])
            tokens += reply_count * (self._text_counts[schema.name] + _SCHEMA_NAME_FRAMING_TOKENS)
        return tokens
