"""Replays a saved transcript call by call at several budgets. It sends nothing, and needs no key."""

from windowfit.insight.replay.log_text import parse_log_text
from windowfit.insight.replay.logs import parse_transcript
from windowfit.insight.replay.results import CallResult, Replay, Retention, Series, Totals
from windowfit.insight.replay.runner import DEFAULT_BUDGETS, fit_step, replay_transcripts
from windowfit.insight.replay.transcript import Transcript

__all__ = [
    "DEFAULT_BUDGETS",
    "CallResult",
    "Replay",
    "Retention",
    "Series",
    "Totals",
    "Transcript",
    "fit_step",
    "parse_log_text",
    "parse_transcript",
    "replay_transcripts",
]
