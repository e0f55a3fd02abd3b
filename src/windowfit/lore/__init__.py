"""Lorebooks: entries that are added to the prompt when their keys match, under book, chat and location budgets."""

from windowfit.lore.active import Active, Included, Skipped
from windowfit.lore.book import Book
from windowfit.lore.checks import Problem, check
from windowfit.lore.config import Lore
from windowfit.lore.entry import Entry
from windowfit.lore.files import load, save
from windowfit.lore.importers.marinara import to_marinara
from windowfit.lore.modes import Retrieval, Router
from windowfit.lore.state import State

__all__ = [
    "Active",
    "Book",
    "Entry",
    "Included",
    "Lore",
    "Problem",
    "Retrieval",
    "Router",
    "Skipped",
    "State",
    "check",
    "load",
    "save",
    "to_marinara",
]
