"""Counts the input tokens of a request: its text, and the overhead that each provider adds."""

from windowfit.counting.counter import TokenCounter, count_lower_bound
from windowfit.counting.factory import Tokenizer, get_token_counter
from windowfit.counting.size import Size

__all__ = ["Size", "TokenCounter", "Tokenizer", "count_lower_bound", "get_token_counter"]
