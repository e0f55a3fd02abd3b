"""Computes the keys of a conversation's state. Clients do not identify conversations, so keys are hashes of turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import batched

from windowfit.cache import MemoizingCache
from windowfit.messages import CACHE_BATCH_SIZE, Message

MAX_KEY_COUNT = 24
_KEY_DIGEST_BYTES = 20
_PREFIX_OVERHEAD_BYTES = 6000

type _BatchKey = tuple[_HashedPrefix, tuple[Message, ...]]


@dataclass(frozen=True, slots=True, eq=False)
class _HashedPrefix:
    """The state of the hash after the first messages of a conversation. It compares by identity."""

    digest: blake2b
    request_keys: tuple[str, ...] = ()
    """The keys of the requests that produced its latest replies, oldest first."""
    is_in_reply: bool = False
    batch_bytes: int = 0
    """The size of the messages that were hashed last."""


_EMPTY_PREFIX = _HashedPrefix(blake2b(digest_size=_KEY_DIGEST_BYTES))


def compute_conversation_keys(messages: Sequence[Message]) -> list[str]:
    """Return the key of the request with `messages`, then those of the requests for its replies, newest first.

    System messages are excluded, since many contain the time of day. So is a prefill, which is part of its reply.
    """
    prefix = _EMPTY_PREFIX
    for batch in batched(messages, CACHE_BATCH_SIZE, strict=False):
        # Only whole batches keep their identity from one request to the next.
        prefix = _prefixes[prefix, batch] if len(batch) == CACHE_BATCH_SIZE else _hash_batch((prefix, batch))
    keys = prefix.request_keys if prefix.is_in_reply else (*prefix.request_keys, prefix.digest.hexdigest())
    return list(reversed(keys[-MAX_KEY_COUNT:]))


def _hash_batch(key: _BatchKey) -> _HashedPrefix:
    prefix, messages = key
    digest = prefix.digest.copy()
    request_keys = list(prefix.request_keys)
    is_in_reply = prefix.is_in_reply
    batch_bytes = 0
    for message in messages:
        texts = [part if type(part) is str else repr(part) for part in message.parts]
        encoded = "\0".join((message.role, *texts, "\1")).encode(errors="surrogatepass")
        batch_bytes += len(encoded)
        if message.role == "system":
            continue
        if message.role == "assistant" and not is_in_reply:
            request_keys.append(digest.hexdigest())
        is_in_reply = message.role == "assistant"
        digest.update(encoded)
    return _HashedPrefix(digest, tuple(request_keys[-MAX_KEY_COUNT:]), is_in_reply, batch_bytes)


_prefixes: MemoizingCache[_BatchKey, _HashedPrefix] = MemoizingCache(
    _hash_batch, lambda _, prefix: _PREFIX_OVERHEAD_BYTES + prefix.batch_bytes
)
