"""Forks child processes, replaces those that exit, and stops them. The parent must have no threads."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from time import monotonic

from windowfit.proxy.errors import logger
from windowfit.proxy.metrics import remove_process_gauges

_POLL_SECONDS = 0.1
_MIN_RESTART_INTERVAL_SECONDS = 1
_EXIT_TIMEOUT_SECONDS = 20
"""How long a child may take to write its records, after it was told to end its calls."""


def can_fork() -> bool:
    return "fork" in multiprocessing.get_all_start_methods()


def fork_process(target: Callable[[], None]) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=target)
    process.start()
    return process


class Child:
    """One supervised process. It must drain on SIGTERM, however often that arrives, and end its calls on SIGUSR1."""

    def __init__(self, target: Callable[[], None]) -> None:
        self._target = target
        self._start_process()

    def _start_process(self) -> None:
        self.process = fork_process(self._target)
        self._start_time = monotonic()

    def restart_if_dead(self) -> None:
        if self.process.is_alive() or monotonic() - self._start_time < _MIN_RESTART_INTERVAL_SECONDS:
            return
        dead_process = self.process
        logger.warning("Process %s exited with code %s, and is replaced.", dead_process.pid, dead_process.exitcode)
        try:
            self._start_process()
        except OSError as error:
            logger.error("Cannot fork a process: %s", error.strerror)
            self._start_time = monotonic()
        if dead_process.pid:
            remove_process_gauges(dead_process.pid)

    def send_signal(self, signal_number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, signal_number)


def supervise_children(children: Sequence[Child], should_stop: Callable[[], bool]) -> None:
    """Replace each child that exits, until `should_stop` returns True."""
    while not should_stop():
        for child in children:
            child.restart_if_dead()
        _wait_for_exit(children)


def stop_children(children: Sequence[Child], drain_seconds: int, should_abort: Callable[[], bool]) -> None:
    """Let `children` drain for `drain_seconds` or until `should_abort` returns True, and wait until they exit."""
    deadline = monotonic() + drain_seconds + _EXIT_TIMEOUT_SECONDS
    while any(child.process.is_alive() for child in children):
        signal_number = signal.SIGTERM
        if monotonic() > deadline:
            signal_number = signal.SIGKILL
        elif should_abort():
            signal_number = signal.SIGUSR1
            deadline = min(deadline, monotonic() + _EXIT_TIMEOUT_SECONDS)
        # The signal is repeated, because a child that has just started may not have installed its handlers.
        for child in children:
            child.send_signal(signal_number)
        _wait_for_exit(children)


def _wait_for_exit(children: Sequence[Child]) -> None:
    wait([child.process.sentinel for child in children if child.process.is_alive()], _POLL_SECONDS)
