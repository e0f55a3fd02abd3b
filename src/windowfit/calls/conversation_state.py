"""Finds the state that earlier turns of a conversation saved."""

from dataclasses import replace
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from windowfit.calls.calibration import MAX_MODEL_NAME_CHARACTERS, UsageSnapshot
from windowfit.calls.context import CallContext
from windowfit.calls.conversation_keys import MAX_KEY_COUNT, compute_conversation_keys
from windowfit.errors import InvalidInput
from windowfit.fitting.report import Fitted
from windowfit.flow import Flow
from windowfit.messages import Prompt
from windowfit.options import FitOptions

if TYPE_CHECKING:
    from windowfit.lore import Lore

# A value that was found this many requests back is saved again, well before its key goes out of range.
_REFRESH_AGE = MAX_KEY_COUNT // 2
_SALT_DIGEST_BYTES = 12


class ConversationState:
    """Loads and saves the summary, lore state, expansions and usage snapshot of one request's conversation."""

    def __init__(self, context: CallContext, prompt: Prompt) -> None:
        self._context = context
        self._prompt = prompt
        self._saved_summary: object = None
        self._lore_salt = ""

    @cached_property
    def _keys(self) -> list[str]:
        return compute_conversation_keys(self._prompt.messages)

    def restore_options(self, options: FitOptions) -> Flow[FitOptions]:
        """Return `options` with the saved summary and lore state, where the caller passed none."""
        summary_keys = []
        if options.summarize and options.summary is None:
            summary_keys = [f"summary:{key}" for key in self._keys]
        lore = options.lore
        lore_keys = []
        if lore is not None and not (lore.state and lore.state.reply):
            self._lore_salt = _compute_lore_salt(lore)
            lore_keys = [f"lore:{self._lore_salt}:{key}" for key in self._keys[1:]]
        values = yield from self._context.load_state([*summary_keys, *lore_keys])

        for age, key in enumerate(summary_keys):
            if key in values:
                options = replace(options, summary=values[key])
                self._saved_summary = values[key] if age < _REFRESH_AGE else None
                break
        saved_lore_state = next((values[key] for key in lore_keys if key in values), None)
        if lore is not None and saved_lore_state:
            options = replace(options, lore=self._restore_lore(lore, saved_lore_state))
        return options

    def _restore_lore(self, lore: Lore, saved_state: Any) -> Lore:
        from windowfit.lore import State

        try:
            return replace(lore, state=State.from_dict(saved_state))
        except InvalidInput:
            self._context.recorder.add_warning("The saved lore state is damaged, so its timers start afresh.")
            return lore

    def save_state(self, fitted: Fitted) -> Flow[None]:
        """Save the summary and lore state of `fitted`.

        This runs before the request is sent, so that an immediate next turn finds them and a summary is paid for once.
        """
        if fitted.summary is not None and fitted.summary != self._saved_summary:
            self._saved_summary = fitted.summary
            yield from self._context.save_state(f"summary:{self._keys[0]}", fitted.summary)
        if fitted.lore and self._lore_salt:
            yield from self._context.save_state(f"lore:{self._lore_salt}:{self._keys[0]}", fitted.lore.state.to_dict())

    def load_expansions(self) -> Flow[Any]:
        """Return what the latest earlier request of the conversation passed to `save_expansions`, or None."""
        keys = [f"expansions:{key}" for key in self._keys[1:]]
        values = yield from self._context.load_state(keys)
        for age, key in enumerate(keys):
            if key in values:
                if age >= _REFRESH_AGE:
                    yield from self.save_expansions(values[key])
                return values[key]
        return None

    def save_expansions(self, value: Any) -> Flow[None]:
        return self._context.save_state(f"expansions:{self._keys[0]}", value)

    def find_usage_snapshot(self, model: str | None) -> UsageSnapshot | None:
        """Return the latest usage snapshot of this conversation with `model`, if there is one."""
        for key in self._keys:
            if snapshot := self._context.calibration_store.get_snapshot(self._get_snapshot_key(model, key)):
                return snapshot
        return None

    def save_usage_snapshot(self, model: str | None, snapshot: UsageSnapshot) -> None:
        self._context.calibration_store.put_snapshot(self._get_snapshot_key(model, self._keys[0]), snapshot)

    def _get_snapshot_key(self, model: str | None, key: str) -> tuple[str | None, ...]:
        return (
            self._context.options.tenant,
            self._context.upstream.origin,
            model and model[:MAX_MODEL_NAME_CHARACTERS],
            key,
        )


def _compute_lore_salt(lore: Lore) -> str:
    """Return a hash of the configuration of `lore`.

    Chats of one tenant often open with the same words, and must not share their variables.
    """
    initial_variables = sorted(lore.state.variables.items()) if lore.state else []
    book_ids = [book.id for book in lore.books]
    identity = (book_ids, lore.user, lore.char, sorted(lore.macros.items()), lore.seed, initial_variables)
    return blake2b(ascii(identity).encode(), digest_size=_SALT_DIGEST_BYTES).hexdigest()
