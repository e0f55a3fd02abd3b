"""Exit codes and one-line messages for errors."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from windowfit.cli.terminal import format_single_line
from windowfit.errors import DoesNotFit, InvalidInput, InvalidSetting, MissingExtra, WindowfitError

EXIT_CHECK_FAILED = 1
"""The command ran to completion and has findings, such as an alert or a problem in a lorebook."""
EXIT_USAGE = 2
EXIT_DOES_NOT_FIT = 3
EXIT_INVALID_INPUT = 4
EXIT_MISSING_EXTRA = 5
EXIT_FAILURE = 6
EXIT_INTERNAL_ERROR = 70
EXIT_INTERRUPTED = 130

# The first match applies, so subclasses precede their base classes.
_EXIT_CODES: dict[type[Exception], int] = {
    click.UsageError: EXIT_USAGE,
    InvalidSetting: EXIT_USAGE,
    DoesNotFit: EXIT_DOES_NOT_FIT,
    InvalidInput: EXIT_INVALID_INPUT,
    click.FileError: EXIT_INVALID_INPUT,
    MissingExtra: EXIT_MISSING_EXTRA,
    WindowfitError: EXIT_FAILURE,
    click.ClickException: EXIT_FAILURE,
    OSError: EXIT_FAILURE,
}


def get_exit_code(error: BaseException) -> int:
    for error_class, exit_code in _EXIT_CODES.items():
        if isinstance(error, error_class):
            return exit_code
    return EXIT_INTERNAL_ERROR


def format_error(error: BaseException) -> str:
    """Return the message of `error` as one line without control characters."""
    if isinstance(error, click.UsageError) and error.ctx:
        message = f"{error.format_message().rstrip()} See `{error.ctx.command_path} --help`."
    elif isinstance(error, click.ClickException):
        message = error.format_message()
    elif isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}."
    elif get_exit_code(error) == EXIT_INTERNAL_ERROR:
        message = (
            f"This is a bug in windowfit ({type(error).__name__}: {error}). Set WINDOWFIT_DEBUG=1 for the traceback."
        )
    else:
        message = str(error)
    return format_single_line(message)


def create_usage_error(message: str) -> click.UsageError:
    """Return an error whose printed message refers to the `--help` of the running command."""
    return click.UsageError(message, click.get_current_context(silent=True))


@contextmanager
def add_error_location(location: str) -> Iterator[None]:
    """Prefix `location` to the message of any `InvalidInput` that the block raises."""
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{location}: {error}") from None
