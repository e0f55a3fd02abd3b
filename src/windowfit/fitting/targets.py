"""The models that a request must fit, each with its limits and its token counter."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from windowfit.budget import Budget
from windowfit.counting import Size, TokenCounter, get_token_counter
from windowfit.fitting.limits import Limits, resolve_limits
from windowfit.formats.base import ParsedRequest
from windowfit.messages import Prompt


class Target(NamedTuple):
    limits: Limits
    counter: TokenCounter


@dataclass(slots=True)
class Targets:
    """One or more targets with one output limit. Plans are made for the first, whose input budget is smallest."""

    members: Sequence[Target]
    requested_output: int
    """The output reserve of the first target before it was lowered."""
    output_reason: str = "above its cap"
    """Why the output reserve is lower than requested, if it is."""

    @property
    def limits(self) -> Limits:
        return self.members[0].limits

    @property
    def counter(self) -> TokenCounter:
        return self.members[0].counter

    def lower_output(self, output: int, reason: str) -> Targets:
        """Return these targets with an output reserve of at most `output`."""
        if all(limits.output <= output for limits, _ in self.members):
            return self
        members = [
            Target(replace(limits, output=min(output, limits.output)), counter) for limits, counter in self.members
        ]
        return Targets(members, self.requested_output, reason)

    def count_excess(self, prompt: Prompt) -> tuple[Size, int]:
        """Return the size of `prompt` and its largest excess over any budget, both in the first target's tokens."""
        sizes = [counter.count_prompt(prompt) for _, counter in self.members]
        excesses = []
        for size, (limits, _) in zip(sizes, self.members, strict=True):
            scaled_surplus = (limits.input - size.upper) * sizes[0].upper // max(size.upper, 1)
            excesses.append(-scaled_surplus)
        return sizes[0], max(excesses)


def resolve_targets(requests: Sequence[ParsedRequest], budget: Budget, has_summarizer: bool) -> Targets:
    """Return the targets for `requests`, which are one request parsed for each model."""
    members = [
        Target(
            resolve_limits(request, budget, has_summarizer),
            get_token_counter(request.model, request.api, budget.for_model(request.model).tokenizer),
        )
        for request in requests
    ]
    if len(members) == 1:
        return Targets(members, members[0].limits.output)
    members.sort(key=lambda target: target.limits.input)
    targets = Targets(members, members[0].limits.output)
    return targets.lower_output(min(limits.output for limits, _ in members), targets.output_reason)
