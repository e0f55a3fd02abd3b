"""Hidden calls with their results. The client never sees them, so its later requests lack them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from windowfit.formats.hidden_calls import ModelOutput


@dataclass(frozen=True, slots=True)
class HiddenStep:
    message_index: int
    """The index of the reply that the step led to. For the reply being written, that is the number of messages."""
    output: ModelOutput
    results: Sequence[str]


@dataclass(frozen=True, slots=True)
class HiddenSteps:
    steps: Sequence[HiddenStep]
    """In the order in which they were made."""
    is_last_round: bool = False
    """Whether the model may not call the tool again."""

    @property
    def is_reply_started(self) -> bool:
        """Whether a step belongs to the reply being written, and so must be sent even if nothing is cut."""
        return any(step.output.messages for step in self.steps)

    def end_with_note(self, note: str) -> HiddenSteps:
        """Return these steps for a last round, with `note` appended to the last result."""
        *earlier_steps, step = self.steps
        *results, last_result = step.results
        return HiddenSteps([*earlier_steps, replace(step, results=[*results, last_result + note])], is_last_round=True)

    def end_without_results(self, note: str) -> HiddenSteps:
        """Return these steps for a last round, with `note` in place of every result."""
        steps = [replace(step, results=[note] * len(step.results)) for step in self.steps]
        return HiddenSteps(steps, is_last_round=True)

    def remove_earlier_steps(self) -> HiddenSteps:
        """Return only the steps of the reply being written."""
        return replace(self, steps=[step for step in self.steps if step.output.messages])
