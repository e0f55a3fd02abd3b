"""A rolling summary of the dropped messages, which a model writes and the caller passes from one fit to the next."""

from windowfit.fitting.summaries.prompt import build_summary_schema
from windowfit.fitting.summaries.summarizer import Summarizer, SummaryResponse
from windowfit.fitting.summaries.update import SummaryUpdate, update_summary

__all__ = ["Summarizer", "SummaryResponse", "SummaryUpdate", "build_summary_schema", "update_summary"]
