"""Fit any LLM request into a token budget, keep what the answer needs, and see what was cut."""

from typing import TYPE_CHECKING

from windowfit.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from windowfit import lore
    from windowfit.api import afit, count, fit
    from windowfit.budget import Budget, Section
    from windowfit.calls.errors import QuotaExceeded, ReplyCut
    from windowfit.clients import call, wrap
    from windowfit.clients.summarizers import summarizer
    from windowfit.documents import Document
    from windowfit.errors import DoesNotFit, InvalidInput, InvalidSetting, WindowfitError
    from windowfit.fitting.report import Fitted, Report
    from windowfit.quotas import Quota

__all__ = [
    "Budget",
    "Document",
    "DoesNotFit",
    "Fitted",
    "InvalidInput",
    "InvalidSetting",
    "Quota",
    "QuotaExceeded",
    "ReplyCut",
    "Report",
    "Section",
    "WindowfitError",
    "afit",
    "call",
    "count",
    "fit",
    "lore",
    "summarizer",
    "wrap",
]

_EXPORTS = {
    "api": ("afit", "count", "fit"),
    "budget": ("Budget", "Section"),
    "calls.errors": ("QuotaExceeded", "ReplyCut"),
    "quotas": ("Quota",),
    "clients": ("call", "wrap"),
    "documents": ("Document",),
    "errors": ("DoesNotFit", "InvalidInput", "InvalidSetting", "WindowfitError"),
    "fitting.report": ("Fitted", "Report"),
    "clients.summarizers": ("summarizer",),
    "lore": ("lore",),
}

if not TYPE_CHECKING:  # With a `__getattr__`, a type checker would accept any attribute name.
    __getattr__ = create_lazy_getattr(__name__, _EXPORTS)


def __dir__() -> list[str]:
    return __all__
