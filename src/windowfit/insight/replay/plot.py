"""Draws a replay: the input of each call, and the cumulative cost."""

import os
from itertools import accumulate

from windowfit.insight.figures import create_figure, save_figure
from windowfit.insight.replay.results import Replay


def save_plot(replay: Replay, path: str | os.PathLike[str]) -> None:
    """Write an image to `path`. If a price is unknown, the second panel shows uncached tokens instead of cost."""
    figure = create_figure(path)
    figure.set_size_inches(10, 3.8)
    input_panel, cost_panel = figure.subplots(1, 2)
    is_priced = replay.uncut.totals.cost is not None
    steps = range(1, len(replay.uncut.calls) + 1)
    for series in (replay.uncut, *replay.budgets):
        style = {"label": f"{series.max_input:,}"} if series.max_input else {"label": "Uncut", "color": "0.4"}
        costs = [
            float(call.cost or 0) if is_priced else call.input_tokens - call.cached_tokens for call in series.calls
        ]
        input_panel.plot(steps, [call.input_tokens for call in series.calls], **style)
        cost_panel.plot(steps, list(accumulate(costs)), **style)
    input_panel.set_title("Input tokens of each call")
    cost_panel.set_title(f"Cumulative cost, {replay.currency}" if is_priced else "Cumulative uncached input tokens")
    for panel in (input_panel, cost_panel):
        panel.set(xlabel="Step", ylim=(0, None))
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.spines[["top", "right"]].set_visible(False)
    input_panel.yaxis.set_major_formatter("{x:,.0f}")
    input_panel.legend(frameon=False, title="Budget")
    save_figure(figure, path)
