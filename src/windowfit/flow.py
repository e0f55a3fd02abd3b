"""Runs flows: generators that yield their I/O as steps, so that one implementation serves sync and async callers."""

from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from windowfit.errors import InvalidSetting

type Step = Callable[[], Any]
type Flow[T] = Generator[Step, Any, T]
"""Yields callables that take no arguments. The driver sends in each one's result, or throws in its exception."""


@dataclass(slots=True)
class Blocking:
    """A step that computes for a long time or waits for a disk. The async driver runs it in a thread."""

    function: Step

    def __call__(self) -> Any:
        return self.function()


@dataclass(slots=True)
class Computation(Blocking):
    """A `Blocking` step that is bound by the CPU."""


computation_runner: ContextVar[Callable[[Step], Awaitable[Any]]] = ContextVar("computation_runner")
"""If it is set, the async driver passes it each `Computation`, so that a server can schedule them by tenant."""


@dataclass(slots=True)
class Concurrent:
    """A step that runs `flows`, at most `max_workers` at a time, and returns their results in order.

    After a failure no further flow starts. Running flows finish, since they are paid for, and then the error is raised.
    """

    flows: Sequence[Flow[Any]]
    max_workers: int

    def __call__(self) -> list[Any]:
        from concurrent.futures import ThreadPoolExecutor

        queue = _FlowQueue(self.flows)
        with ThreadPoolExecutor(self.max_workers) as pool:
            try:
                workers = queue.create_workers(self.max_workers)
                for future in [pool.submit(copy_context().run, run_flow, worker) for worker in workers]:
                    future.result()
            finally:
                queue.is_cancelled = True  # After a KeyboardInterrupt too, the workers must start no further flow.
        return queue.results


class _FlowQueue:
    """Hands out flows to workers, and collects their results."""

    def __init__(self, flows: Sequence[Flow[Any]]) -> None:
        self.results: list[Any] = [None] * len(flows)
        self.is_cancelled = False
        self._pending = enumerate(flows)

    def create_workers(self, max_workers: int) -> list[Flow[None]]:
        return [self._run_pending() for _ in range(min(max_workers, len(self.results)))]

    def _run_pending(self) -> Flow[None]:
        for index, flow in self._pending:
            if self.is_cancelled:
                return
            try:
                self.results[index] = yield from flow
            except Exception:
                self.is_cancelled = True
                raise


@dataclass(slots=True)
class _Raised:
    """The outcome of a step that failed."""

    error: Exception

    def take_error(self) -> Exception:
        """Return `error` and drop the reference, which its traceback would turn into a cycle that holds the request."""
        error = self.error
        del self.error
        return error


@dataclass(slots=True)
class _Returned[T]:
    """A generator's return value. It replaces `StopIteration`, which a future cannot carry."""

    value: T


def _resume_generator[Y, T](generator: Generator[Y, Any, T], outcome: Any) -> Y | _Returned[T]:
    """Pass the `outcome` of its last step to `generator`, and return what it yields or returns next."""
    try:
        if isinstance(outcome, _Raised):
            return generator.throw(outcome.take_error())
        return generator.send(outcome)
    except StopIteration as stop:
        return _Returned(stop.value)


def _delegate_step(step: Step) -> Flow[Any]:
    """Yield `step` to the outer driver, and return its outcome."""
    try:
        return (yield step)
    except Exception as error:
        return _Raised(error)


def run_flow[T](flow: Flow[T]) -> T:
    """Run `flow` and return its value. Raise `InvalidSetting` if a step is async."""
    outcome: Any = None
    while not isinstance(step := _resume_generator(flow, outcome), _Returned):
        try:
            outcome = step()
        except Exception as error:
            outcome = _Raised(error)
        if isinstance(outcome, Awaitable):
            if isinstance(outcome, Coroutine):
                outcome.close()
            raise InvalidSetting("An async function was passed to a sync call. Use the async form, such as `afit`.")
    return step.value


async def arun_flow[T](flow: Flow[T]) -> T:
    """Run `flow`, whose steps may be sync or async, and return its value."""
    outcome: Any = None
    while not isinstance(step := _resume_generator(flow, outcome), _Returned):
        try:
            outcome = _schedule_step(step) if isinstance(step, Blocking | Concurrent) else step()
            if isinstance(outcome, Awaitable):
                outcome = await outcome
        except Exception as error:
            outcome = _Raised(error)
    return step.value


async def _schedule_step(step: Blocking | Concurrent) -> Any:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:  # Under trio, which the SDKs also support, the step runs inline.
        if isinstance(step, Blocking):
            return step.function()
        return [await arun_flow(flow) for flow in step.flows]
    if isinstance(step, Computation):
        return await computation_runner.get(asyncio.to_thread)(step.function)
    if isinstance(step, Blocking):
        return await asyncio.to_thread(step.function)
    queue = _FlowQueue(step.flows)
    workers = queue.create_workers(step.max_workers)
    for error in await asyncio.gather(*map(arun_flow, workers), return_exceptions=True):
        if error is not None:
            raise error
    return queue.results


def run_in_thread[T](flow: Flow[T]) -> Flow[T]:
    """Run `flow` with the computation between its steps turned into `Computation` steps."""
    outcome: Any = None
    while True:
        step: Step | _Returned[T] = yield Computation(partial(_resume_generator, flow, outcome))
        if isinstance(step, _Returned):
            return step.value
        outcome = yield from _delegate_step(step)


def run_with_variable[T, V](flow: Flow[T], variable: ContextVar[V], value: V) -> Flow[T]:
    """Run `flow` with `variable` set during its steps. A flow cannot set one itself, since it changes threads."""

    async def await_result(result: Awaitable[Any]) -> Any:
        with variable.set(value):
            return await result

    def run_step(step: Step) -> Any:
        with variable.set(value):
            result = step()
        return await_result(result) if isinstance(result, Awaitable) and not isinstance(step, Blocking) else result

    outcome: Any = None
    while not isinstance(step := _resume_generator(flow, outcome), _Returned):
        bound_step = partial(run_step, step)
        outcome = yield from _delegate_step(type(step)(bound_step) if isinstance(step, Blocking) else bound_step)
    return step.value


def read_next_output(generator: Generator[Any, Any, Any]) -> Flow[Any]:
    """Run the steps of `generator` until it yields a value that is not callable, and return that value.

    Return None once `generator` has finished.
    """
    outcome: Any = None
    while not isinstance(yielded := _resume_generator(generator, outcome), _Returned):
        if not callable(yielded):
            return yielded
        outcome = yield from _delegate_step(yielded)
    return None
