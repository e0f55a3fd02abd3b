"""Runs the proxy's processes: the workers, which accept connections, and as many large-request processes.

Parsing and fitting a body of many megabytes holds the GIL for hundreds of milliseconds at a time. A worker therefore
relays such a request, over a Unix socket, to a large-request process, which is a complete proxy of its own.
"""

import asyncio
import gc
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from windowfit import cache, dashboard
from windowfit.errors import InvalidSetting
from windowfit.proxy.app import ProcessRole
from windowfit.proxy.errors import logger
from windowfit.proxy.listeners import LISTEN_BACKLOG, create_listeners, get_port
from windowfit.proxy.metrics import share_metrics
from windowfit.proxy.request_options import resolve_lore
from windowfit.proxy.server import Announce, announce_server, load_embedding_models, run_server
from windowfit.proxy.settings import ProxySettings
from windowfit.proxy.supervisor import Child, can_fork, fork_process, stop_children, supervise_children
from windowfit.store import Store

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LARGE_REQUEST_NICENESS = 5
"""When all cores are busy, the workers get them first."""
_SWITCH_INTERVAL_SECONDS = 0.0002
"""While a thread fits a request, the event loop waits this long for the GIL after each system call."""
_GC_THRESHOLD = 20_000
"""The net allocations that start a collection. At Python's default, a new chat spends an eighth of its time in them."""
_WORKER_CACHE_BYTES = 128 * cache.MEGABYTE
"""The default of `cache_bytes`. A large-request process keeps the library's, which holds a chat of a million tokens."""


def serve(settings: ProxySettings, announce: Announce = print) -> None:
    """Serve until SIGTERM or SIGINT. A second signal ends draining. Records are written in both cases.

    `announce` receives each line of the startup message. This forks, so call it before starting any thread.
    """
    resolve_lore(settings, {})  # An invalid [serve.lore] fails at startup instead of on each request.
    load_embedding_models(settings)
    with Store(settings.store) as store:  # This validates the URL, and does not connect.
        store_url = store.url
    role = ProcessRole(token=dashboard.resolve_token(settings.host))
    with ExitStack() as stack:
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_GC_THRESHOLD)
        gc.freeze()  # Later collections skip the modules, which shortens them and keeps their pages shared.
        stack.callback(gc.unfreeze)
        large_listener = _prepare_subprocesses(stack, settings.workers)
        if large_listener is None:
            return _run_main_worker(settings, role, announce)
        role = replace(role, large_request_socket=large_listener.getsockname())
        if settings.workers > 1:
            return _supervise_workers(settings, role, large_listener, announce, store_url)
        # This process is the worker and will have threads, so another one has to fork the replacements.
        supervisor = fork_process(partial(_supervise_large_request_process, settings, large_listener))
        stack.callback(supervisor.join)
        stack.callback(_request_stop, supervisor)
        return _run_main_worker(settings, role, announce)


def _prepare_subprocesses(stack: ExitStack, worker_count: int) -> socket.socket | None:
    """Return the listener for large requests, in a private directory that also holds the metrics.

    Return None if subprocesses are unavailable, or raise `InvalidSetting` if `worker_count` needs them.
    """
    if not can_fork():
        if worker_count > 1:
            raise InvalidSetting("workers needs fork(), which this platform lacks. Run several proxies instead.")
        return None
    try:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="windowfit-", ignore_cleanup_errors=True))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(os.path.join(directory, "socket"))
    except OSError as error:
        problem = f"Cannot create a socket in the temporary directory ({error}). Set TMPDIR to a short, writable path."
        if worker_count > 1:
            raise InvalidSetting(problem) from None
        logger.warning("%s Until then, large requests delay small ones.", problem)
        return None
    listener.listen(LISTEN_BACKLOG)
    stack.enter_context(share_metrics(directory))
    return listener


def _supervise_workers(
    settings: ProxySettings, role: ProcessRole, large_listener: socket.socket, announce: Announce, store_url: str
) -> None:
    # The supervisor keeps every listener open, so the connections of a dead worker wait for its replacement.
    listeners_by_worker = create_listeners(settings.host, settings.port, settings.workers)
    all_listeners = [listener for listeners in listeners_by_worker for listener in listeners]
    received_signals: list[int] = []
    workers: list[Child] = []
    large_request_processes: list[Child] = []
    with _handle_signals(_STOP_SIGNALS, received_signals.append):
        try:
            for listeners in listeners_by_worker:
                workers.append(Child(partial(_run_child, settings, replace(role, listeners=listeners), all_listeners)))
                large_request_processes.append(_start_large_request_process(settings, large_listener, all_listeners))
            announce_server(settings, get_port(all_listeners), store_url, role.token, announce)
            supervise_children([*workers, *large_request_processes], lambda: bool(received_signals))
        finally:
            for listener in all_listeners:
                listener.close()
            for children in (workers, large_request_processes):
                stop_children(children, settings.drain_seconds, lambda: len(received_signals) > 1)


def _start_large_request_process(
    settings: ProxySettings, listener: socket.socket, inherited_listeners: Sequence[socket.socket] = ()
) -> Child:
    role = ProcessRole(listeners=[listener], is_large_request_process=True)
    return Child(partial(_run_child, replace(settings, dashboard=False), role, inherited_listeners))


def _request_stop(process: multiprocessing.process.BaseProcess) -> None:
    if process.pid and process.is_alive():
        os.kill(process.pid, signal.SIGUSR1)


def _supervise_large_request_process(settings: ProxySettings, listener: socket.socket) -> None:
    """Run until the parent sends SIGUSR1 or dies. The parent has drained by then."""
    parent = multiprocessing.parent_process()
    assert parent
    received_signals: list[int] = []
    with _handle_signals((*_STOP_SIGNALS, signal.SIGUSR1), received_signals.append):
        children = [_start_large_request_process(settings, listener)]
        supervise_children(children, lambda: signal.SIGUSR1 in received_signals or not parent.is_alive())
        stop_children(children, settings.drain_seconds, lambda: not parent.is_alive())
    if not parent.is_alive():
        _remove_runtime_directory(listener.getsockname())


def _remove_runtime_directory(socket_path: str) -> None:
    """Remove the directory that a killed parent has left behind."""
    shutil.rmtree(os.path.dirname(socket_path), ignore_errors=True)


def _run_main_worker(settings: ProxySettings, role: ProcessRole, announce: Announce) -> None:
    cache.set_max_bytes(_WORKER_CACHE_BYTES)
    with _create_runtime(settings) as (runner, store, signals):
        loop = runner.get_loop()

        def enqueue_signal(signal_number: int) -> None:
            loop.call_soon_threadsafe(signals.put_nowait, signal_number)

        with _handle_signals(_STOP_SIGNALS, enqueue_signal), store:
            runner.run(run_server(settings, store, signals, announce, role))


def _run_child(settings: ProxySettings, role: ProcessRole, inherited_listeners: Sequence[socket.socket]) -> None:
    """Serve until SIGTERM and then drain, or until SIGUSR1 or the death of the parent."""
    if role.is_large_request_process:
        os.nice(_LARGE_REQUEST_NICENESS)
    else:
        cache.set_max_bytes(_WORKER_CACHE_BYTES)
    for listener in inherited_listeners:
        if listener not in role.listeners:
            listener.close()
    parent = multiprocessing.parent_process()
    assert parent
    with _create_runtime(settings) as (runner, store, signals):
        loop = runner.get_loop()
        is_draining = False

        def handle_signal(signal_number: int) -> None:
            nonlocal is_draining
            # A service manager signals the whole process group too, so a second SIGTERM must not end draining.
            if not is_draining:
                is_draining = True
                loop.call_soon_threadsafe(signals.put_nowait, signal_number)
            if signal_number == signal.SIGUSR1:
                loop.call_soon_threadsafe(signals.put_nowait, signal_number)

        def handle_parent_death() -> None:
            loop.remove_reader(parent.sentinel)
            handle_signal(signal.SIGUSR1)

        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the supervisor, which stops the children.
        loop.add_reader(parent.sentinel, handle_parent_death)
        with _handle_signals((signal.SIGTERM, signal.SIGUSR1), handle_signal), store:
            runner.run(run_server(settings, store, signals, None, role))
    if role.large_request_socket and not parent.is_alive():
        _remove_runtime_directory(role.large_request_socket)


@contextmanager
def _create_runtime(settings: ProxySettings) -> Iterator[tuple[asyncio.Runner, Store, asyncio.Queue[int]]]:
    """Yield an event loop, a store and a signal queue. Close the store inside the block, while signals are handled."""
    with asyncio.Runner() as runner:
        yield runner, Store(settings.store, keep_days=settings.keep_days), asyncio.Queue()


@contextmanager
def _handle_signals(signal_numbers: Sequence[int], handle_signal: Callable[[int], object]) -> Iterator[None]:
    """`loop.add_signal_handler` is avoided: a signal that arrives while the loop closes can deadlock the process."""
    with ExitStack() as stack:
        for signal_number in signal_numbers:
            previous_handler = signal.signal(signal_number, lambda number, _: handle_signal(number))
            stack.callback(signal.signal, signal_number, previous_handler)
        yield
