"""The result of counting a request, and the subtotals from which it is built."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Size:
    """The number of input tokens in a request."""

    tokens: int
    """The estimate."""
    upper: int
    """The upper bound. Compare this with a budget."""
    exact: bool
    """Whether `tokens` is known to equal the provider's count."""
    sections: dict[str, int]
    """The estimate of each section. They sum to `tokens`."""
    notes: tuple[str, ...] = ()
    """The assumptions made about input that the request does not contain."""


class CountAccumulator:
    """The subtotals of one count. The defaults are class attributes, so that creating an instance is cheap."""

    instruction_tokens: float = 0
    result_tokens: float = 0
    error_margin: float = 0
    """The tokens that the upper bound adds after the estimate is multiplied by `Overheads.error_factor`."""
    attachment_tokens: float = 0
    attachment_upper_bound: float = 0
    is_plain_text = True
    """Whether the request consists only of messages with a single text part."""
    notes: tuple[str, ...] = ()
    media_detail: str | None = None
    """The resolution of attachments that do not specify one."""
