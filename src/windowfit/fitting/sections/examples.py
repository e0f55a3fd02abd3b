"""The examples section: whole pairs are dropped, the least relevant first."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from windowfit.errors import InvalidInput
from windowfit.fitting.allocation import Allocation, Demand, SectionBounds
from windowfit.fitting.cuts import Cut
from windowfit.fitting.sections.base import FitContext, SectionPolicy
from windowfit.fitting.selection import ExchangeBlock, Selection
from windowfit.messages import Message
from windowfit.relevance.scorer import apply_scorer

_MAX_EXAMPLES = 10_000
_KEY_PAIRS = (("input", "output"), ("user", "assistant"), ("question", "answer"))


class ExamplesPolicy(SectionPolicy):
    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        examples = context.options.examples
        if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
            raise InvalidInput("`examples` must be a list of (input, output) pairs. Put a single pair in a list.")
        self._pairs = [_parse_example(index, example) for index, example in enumerate(examples)]
        self._sizes = [
            context.counter.count_turn([Message("user", (input_text,)), Message("assistant", (output_text,))], False)
            for input_text, output_text in self._pairs
        ]

    def measure_demands(self, available_tokens: int, bounds: Mapping[str, SectionBounds]) -> dict[str, Demand]:
        return {"examples": Demand(sum(self._sizes))}

    def select_content(self, allocation: Allocation) -> Selection:
        share = allocation.shares["examples"]
        candidates = range(len(self._pairs)) if sum(self._sizes) <= share else self._rank_examples()
        kept_indexes = set()
        token_count = 0
        for index in candidates:
            if token_count + self._sizes[index] <= share:
                kept_indexes.add(index)
                token_count += self._sizes[index]
        cuts = [
            Cut("examples", f"examples[{index}]", "dropped", size, 0, "did not fit beside more relevant ones")
            for index, size in enumerate(self._sizes)
            if index not in kept_indexes
        ]
        pairs = [self._pairs[index] for index in sorted(kept_indexes)]
        return Selection(token_count, lambda: cuts, [ExchangeBlock("examples", pairs, token_count)])

    def count_offered_tokens(self) -> dict[str, int]:
        return {"examples": sum(self._sizes)}

    def _rank_examples(self) -> Sequence[int]:
        """Return the indexes of the examples, the one whose input is most like the question first."""
        from windowfit.relevance.bm25 import Bm25Index

        question = self.context.conversation.question
        scorer = self.context.options.get_scorer("examples")
        inputs = [input_text for input_text, _ in self._pairs]
        scores = apply_scorer(scorer, question, inputs) if scorer else Bm25Index(inputs).score_query(question)
        return sorted(range(len(inputs)), key=lambda index: -scores[index])


def _parse_example(index: int, example: Any) -> tuple[str, str]:
    if index >= _MAX_EXAMPLES:
        raise InvalidInput(f"examples[{index}] is past the limit of {_MAX_EXAMPLES:,} examples. Pass fewer.")
    if isinstance(example, Mapping):
        example = next(([example[key] for key in keys] for keys in _KEY_PAIRS if example.keys() >= set(keys)), None)
    match example:
        case (str(input_text), str(output_text)) if input_text.strip() and output_text.strip():
            return input_text, output_text
    raise InvalidInput(f"examples[{index}] must be two texts: (input, output), or a mapping with `input` and `output`.")
