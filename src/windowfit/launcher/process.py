"""Runs a program that shares this process's terminal, and passes on signals and its exit code."""

import asyncio
import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from windowfit.errors import WindowfitError

_EXIT_NOT_EXECUTABLE = 126
_EXIT_NOT_FOUND = 127
_EXIT_SIGNAL_BASE = 128
_KEYBOARD_SIGNAL_NAMES = ("SIGINT", "SIGQUIT", "SIGBREAK")
_FORWARDED_SIGNAL_NAMES = (*_KEYBOARD_SIGNAL_NAMES, "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


class ProgramNotStarted(WindowfitError):
    """The program cannot be started. `exit_code` is the one that a shell would give."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def find_program(name: str) -> str:
    """Return the path of the program `name`. Raise `ProgramNotStarted` if it is missing or not executable."""
    if path := shutil.which(name):
        return path
    if os.path.dirname(name) and os.path.exists(name):
        raise ProgramNotStarted(f"{name} is not an executable file. Check its permissions.", _EXIT_NOT_EXECUTABLE)
    raise ProgramNotStarted(f"There is no program {name!r}. Install it, or pass its path.", _EXIT_NOT_FOUND)


async def run_program(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run `command` to its end, and return its exit code, or 128 plus the number of the signal that killed it."""
    name, *arguments = command
    received_signals = asyncio.Queue[int]()
    with ExitStack() as stack:
        _install_signal_handlers(received_signals, stack)
        try:
            # Inherited descriptors stay open, as for `<(...)`. Those that Python opens are not inheritable.
            process = await asyncio.create_subprocess_exec(
                find_program(name), *arguments, env=environment, close_fds=False
            )
        except OSError as error:
            raise ProgramNotStarted(f"{name} cannot be started: {error.strerror}.", _EXIT_NOT_EXECUTABLE) from None
        stack.callback(asyncio.create_task(_forward_signals(received_signals, process)).cancel)
        return_code = await process.wait()
    return return_code if return_code >= 0 else _EXIT_SIGNAL_BASE - return_code


def _install_signal_handlers(received_signals: asyncio.Queue[int], stack: ExitStack) -> None:
    """Put each signal into `received_signals` until `stack` closes. One that is ignored, as under nohup, stays so."""
    loop = asyncio.get_running_loop()

    def enqueue_signal(signal_number: int, _: object) -> None:
        loop.call_soon_threadsafe(received_signals.put_nowait, signal_number)

    for signal_number in signal.Signals:
        if signal_number.name in _FORWARDED_SIGNAL_NAMES and signal.getsignal(signal_number) != signal.SIG_IGN:
            stack.callback(signal.signal, signal_number, signal.signal(signal_number, enqueue_signal))


async def _forward_signals(received_signals: asyncio.Queue[int], process: asyncio.subprocess.Process) -> None:
    while True:
        signal_number = signal.Signals(await received_signals.get())
        # The terminal sends Ctrl-C to the program too, and many programs exit on a second one.
        if signal_number.name not in _KEYBOARD_SIGNAL_NAMES or not _is_foreground_process():
            with suppress(ProcessLookupError):
                process.send_signal(signal_number)


def _is_foreground_process() -> bool:
    if os.name == "nt":
        return True
    try:
        with open(os.ctermid(), "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
