"""Progress reporting on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from windowfit.cli.terminal import print_text

_LOG_LINE_COUNT = 10


@contextmanager
def show_progress(label: str, *, is_logged: bool) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed count and the total.

    A terminal shows a progress bar. Any other stream gets a line for each tenth of the total, if `is_logged`.
    """

    def log_progress(completed: int, total: int) -> None:
        if is_logged and _LOG_LINE_COUNT * completed // total > _LOG_LINE_COUNT * (completed - 1) // total:
            print_text(f"{label}: {completed:,} of {total:,}", to_stderr=True)

    if not sys.stderr.isatty():
        yield log_progress
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress_bar:
        task_id = progress_bar.add_task(label, total=None)
        yield lambda completed, total: progress_bar.update(task_id, completed=completed, total=total)
