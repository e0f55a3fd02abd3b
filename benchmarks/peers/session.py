"""Drives an adapter as an application would."""

import time

from peers.messages import copy_messages


class Session:
    """The successive requests of one conversation. A stateful library receives its own earlier output."""

    def __init__(self, fitter, max_tokens):
        self._fitter = fitter
        self._max_tokens = max_tokens
        self._stored_history = []
        self._stored_end = 0
        self.durations_ms = []
        """The library's CPU time for each request."""

    def fit_messages(self, messages):
        """Return what the library sends for `messages`, which must extend those of the previous request."""
        fitter = self._fitter
        history = self._stored_history + fitter.import_messages(copy_messages(messages[self._stored_end :]))
        start = time.process_time()
        history = fitter.trim_history(history, self._max_tokens)
        self.durations_ms.append(1000 * (time.process_time() - start))
        if fitter.is_stateful:
            self._stored_history = history
            self._stored_end = len(messages)
        return copy_messages(fitter.export_messages(history))


def fit_once(fitter, messages, max_tokens):
    """Return what the library sends for `messages` as the first request of a conversation."""
    return Session(fitter, max_tokens).fit_messages(messages)
