"""Formats the measurements that several parts report."""

from statistics import fmean


def format_percent(values):
    """Return the mean of booleans or fractions as a percentage."""
    return f"{100 * fmean(values):.0f}"


def format_size_cells(budget_fractions):
    """Return the cells for requests whose sizes, as fractions of their budgets, are `budget_fractions`."""
    return {
        "Over budget, %": format_percent([fraction > 1 for fraction in budget_fractions]),
        "Size, % of the budget": format_percent(budget_fractions),
    }
