"""Writes records in the background: a bounded queue, and a thread that drains it in batches."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from windowfit.calls.record import Record
from windowfit.store.errors import StoreError
from windowfit.store.rows import encode_record

logger = logging.getLogger("windowfit.store")

_BATCH_SIZE = 500
_WRITE_INTERVAL_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 2.0
_FIRST_MAINTENANCE_DELAY_SECONDS = 5.0
_MAINTENANCE_INTERVAL_SECONDS = 60.0
_WARNING_INTERVAL_SECONDS = 10.0
_JOIN_TIMEOUT_SECONDS = 1
_MAX_ERROR_LENGTH = 200


class RecordWriter:
    """A record leaves the queue only after its batch is committed. Ids are unique, so a retried write is idempotent.

    `run_maintenance_step` is called between batches. It must be short, and it returns True if more work may remain.
    """

    def __init__(
        self,
        insert_rows: Callable[[Sequence[dict[str, Any]]], None],
        run_maintenance_step: Callable[[], bool],
        max_queue_size: int,
    ) -> None:
        self._insert_rows = insert_rows
        self._run_maintenance_step = run_maintenance_step
        self._max_queue_size = max_queue_size
        self._queue: deque[Record] = deque()
        self._condition = threading.Condition()
        self._wakeup_event = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        self.is_failing = False
        self._enqueued_count = 0
        self._dequeued_count = 0
        self._next_warning_time = 0.0
        self._next_maintenance_time = time.monotonic() + _FIRST_MAINTENANCE_DELAY_SECONDS
        self.lost_count = 0

    @property
    def pending_count(self) -> int:
        return len(self._queue)

    def put(self, record: Record) -> None:
        """Queue `record`, or count it as lost if the queue is full or closed."""
        with self._condition:
            if self._is_closed:
                self._report_lost_records(1, "the store is closed")
                return
            if len(self._queue) >= self._max_queue_size:
                self._report_lost_records(1, f"the queue is full (queue_size={self._max_queue_size})")
                return
            self._queue.append(record)
            self._enqueued_count += 1
            if len(self._queue) == _BATCH_SIZE:
                self._wakeup_event.set()
            if self._thread is None:
                self._start_thread()

    def flush(self, timeout: float) -> bool:
        """Wait until the records queued so far are processed. Return False if `timeout` seconds elapse first."""
        with self._condition:
            target_count = self._enqueued_count
            self._wakeup_event.set()
            return self._condition.wait_for(lambda: self._dequeued_count >= target_count, timeout)

    def close(self, timeout: float) -> None:
        """Flush for up to `timeout` seconds, count the remaining records as lost, and stop the thread."""
        if self._is_closed:
            return
        thread = self._thread
        if thread:
            self.flush(timeout)
        elif self._queue:
            self._write_batch()
        with self._condition:
            self._is_closed = True
            self._next_warning_time = 0
            if self._queue:
                self._report_lost_records(len(self._queue), "the store could not be written before it was closed")
                self._queue.clear()
            elif self.lost_count:
                logger.warning("%d call records were lost in total.", self.lost_count)
        self._wakeup_event.set()
        if thread:
            thread.join(_JOIN_TIMEOUT_SECONDS)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run_loop, name="windowfit-store", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The thread limit is reached or Python is exiting. The next `put` or `close` retries.
            return
        self._thread = thread

    def _run_loop(self) -> None:
        delay_seconds = _WRITE_INTERVAL_SECONDS
        while not self._is_closed:
            self._wakeup_event.wait(delay_seconds)
            self._wakeup_event.clear()
            while self._queue and self._write_batch() == _BATCH_SIZE:
                pass
            if self.is_failing:
                delay_seconds = min(2 * delay_seconds, _MAX_BACKOFF_SECONDS)
                continue
            delay_seconds = _WRITE_INTERVAL_SECONDS
            if self._is_closed or time.monotonic() < self._next_maintenance_time:
                continue
            has_more_work = self._try_maintenance_step()
            if has_more_work:
                continue
            self._next_maintenance_time = time.monotonic() + _MAINTENANCE_INTERVAL_SECONDS
            with self._condition:
                if not self._queue:  # An idle thread exits, so that an unreferenced, unclosed store can be collected.
                    self._thread = None
                    return

    def _write_batch(self) -> int:
        """Write the oldest batch and remove it from the queue. Return its size, or 0 if the database failed."""
        with self._condition:
            batch = list(islice(self._queue, _BATCH_SIZE))
        try:
            error_messages = self._write_valid_records(batch)
        except StoreError as error:
            if not self.is_failing:
                logger.warning("%s Calls continue, and up to %d records are buffered.", error, self._max_queue_size)
            self.is_failing = True
            return 0
        if self.is_failing:
            logger.warning("The store can be written again.")
        with self._condition:
            self.is_failing = False
            if not self._is_closed:
                for _ in batch:
                    self._queue.popleft()
                if error_messages:
                    self._report_lost_records(len(error_messages), f"they cannot be stored ({error_messages[0]})")
                self._dequeued_count += len(batch)
                self._condition.notify_all()
        return len(batch)

    def _write_valid_records(self, records: list[Record]) -> list[str]:
        """Write the valid `records`, and return an error message for each invalid one.

        An invalid record would block the queue permanently, so a rejected batch is bisected to isolate it.
        """
        try:
            self._insert_rows([encode_record(record) for record in records])
        except StoreError:
            raise
        except Exception as error:
            if len(records) <= 1:
                return [str(error)[:_MAX_ERROR_LENGTH]]
            middle = len(records) // 2
            return self._write_valid_records(records[:middle]) + self._write_valid_records(records[middle:])
        return []

    def _try_maintenance_step(self) -> bool:
        try:
            return self._run_maintenance_step()
        except Exception as error:
            logger.warning("Store maintenance failed and will be retried. %s", error)
            return False

    def _report_lost_records(self, record_count: int, reason: str) -> None:
        self.lost_count += record_count
        if time.monotonic() >= self._next_warning_time:
            self._next_warning_time = time.monotonic() + _WARNING_INTERVAL_SECONDS
            logger.warning("Lost %d call records (%d in total): %s.", record_count, self.lost_count, reason)
