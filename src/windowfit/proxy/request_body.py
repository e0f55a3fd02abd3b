"""Reads a request body within the size limit, which applies both before and after decompression.

Both run in chunks, so that no body blocks the event loop and each byte is charged to the lease before the next.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from compression import zstd
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from windowfit.cache import MEGABYTE
from windowfit.proxy.admission import Lease
from windowfit.proxy.errors import RejectedRequest

_CHUNK_BYTES = 256 * 1024
_CONTAINER_BYTES = 32
"""What a JSON object or array counts as. Once parsed, even an empty one takes more memory than that much text."""
_CONTAINER_IN_FLIGHT_BYTES = 128
"""What one is charged. It may be a message, and fitting one takes as much memory as fitting that much text."""
_UNCOMPRESSED_ENCODINGS = ("", "identity")
_GZIP_WINDOW_BITS = zlib.MAX_WBITS | 16
"""Adding 16 makes zlib expect a gzip header."""
_DECOMPRESSOR_FACTORIES: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(_GZIP_WINDOW_BITS),
    "deflate": zlib.decompressobj,
    "zstd": zstd.ZstdDecompressor,
}


class UndecodableBody(RejectedRequest):
    """The Content-Encoding is unsupported, or the body does not follow it."""


class RequestBody:
    """The body of `incoming`. Its methods raise `RejectedRequest` past `max_bytes` or the limits of `lease`."""

    def __init__(self, incoming: web.Request, lease: Lease, max_bytes: int) -> None:
        self.raw_size = 0
        self._incoming = incoming
        self._lease = lease
        self._max_bytes = max_bytes
        self._raw_chunks: list[bytes] = []
        self._encoding = ", ".join(incoming.headers.getall("Content-Encoding", ())).strip().lower()
        self._decoder: Iterator[bytes] | None = None
        self._decoding_error: UndecodableBody | None = None
        self._decoded_chunks: list[bytes] = []
        self._decoded_size = 0
        self._container_count = 0

    async def receive_chunks(self, timeout_seconds: int) -> None:
        """Read the body as it was sent, within `timeout_seconds` in total."""
        declared_size = self._incoming.content_length or 0
        self._check_size(declared_size)
        self._lease.reserve_bytes(declared_size)
        try:
            async with asyncio.timeout(timeout_seconds):
                async for chunk in self._incoming.content.iter_any():
                    self.raw_size += len(chunk)
                    self._check_size(self.raw_size)
                    self._lease.charge_bytes(self.raw_size)
                    self._raw_chunks.append(chunk)
        except TimeoutError:
            message = f"The body did not arrive within {timeout_seconds} s. Raise the proxy's client_timeout_seconds."
            raise RejectedRequest(HTTPStatus.REQUEST_TIMEOUT, message) from None
        except HttpProcessingError, web.RequestPayloadError:
            raise RejectedRequest(HTTPStatus.BAD_REQUEST, "The body's chunked encoding is malformed.") from None

    async def iter_raw_chunks(self) -> AsyncIterator[bytes]:
        for chunk in self._raw_chunks:
            yield chunk
            await asyncio.sleep(0)

    def get_raw_bytes(self) -> bytes:
        raw_bytes = b"".join(self._raw_chunks)
        self._raw_chunks = [raw_bytes]
        return raw_bytes

    async def decode_json(self) -> bytes:
        """Return the decompressed body. Raise `UndecodableBody` if it cannot be decompressed."""
        await self.exceeds_size(self._max_bytes)
        if self._encoding in _UNCOMPRESSED_ENCODINGS:
            self._decoded_chunks = []
            return self.get_raw_bytes()
        body = b"".join(self._decoded_chunks)
        self._decoded_chunks = []
        return body

    async def exceeds_size(self, size: int) -> bool:
        """Decode the body until its counted size exceeds `size`, and return whether it does."""
        if self._decoding_error:
            raise self._decoding_error
        if self._decoder is None:
            is_compressed = self._encoding not in _UNCOMPRESSED_ENCODINGS
            chunks = self._raw_chunks
            self._decoder = _decompress_chunks(chunks, self._encoding) if is_compressed else iter(chunks)
        try:
            for chunk in self._decoder:
                if self._add_decoded_chunk(chunk) > size:
                    return True
                if self._decoded_size >= _CHUNK_BYTES:
                    await asyncio.sleep(0)
        except UndecodableBody as error:
            self._decoding_error = error
            raise
        return False

    def _add_decoded_chunk(self, chunk: bytes) -> int:
        """Keep `chunk`, charge the lease, and return the counted size of the body so far."""
        self._decoded_chunks.append(chunk)
        self._decoded_size += len(chunk)
        self._container_count += _count_brackets(chunk)
        if self._container_count * _CONTAINER_BYTES > self._max_bytes:
            raise RejectedRequest(
                HTTPStatus.CONTENT_TOO_LARGE,
                f"The body has over {self._max_bytes // _CONTAINER_BYTES:,} opening brackets. "
                "Send less, or raise the proxy's max_body_mb.",
            )
        size = max(self._decoded_size, self._container_count * _CONTAINER_BYTES)
        self._check_size(size)
        container_bytes = min(self._container_count * _CONTAINER_IN_FLIGHT_BYTES, self._lease.max_bytes)
        self._lease.charge_bytes(max(size, container_bytes))
        return size

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise RejectedRequest(
                HTTPStatus.CONTENT_TOO_LARGE,
                f"The body exceeds {self._max_bytes // MEGABYTE} MB. Send less, or raise the proxy's max_body_mb.",
            )


def _count_brackets(chunk: bytes) -> int:
    """Return the number of `{` and `[`. `replace` searches with memchr, which is ten times as fast as `count`."""
    return len(chunk) - len(chunk.replace(b"{", b"").replace(b"[", b""))


def _decompress_chunks(raw_chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    """Yield the output in chunks of at most `_CHUNK_BYTES`."""
    if encoding not in _DECOMPRESSOR_FACTORIES:
        raise UndecodableBody(
            HTTPStatus.UNSUPPORTED_MEDIA_TYPE,
            f"The proxy does not support this Content-Encoding. Use {', '.join(_DECOMPRESSOR_FACTORIES)} or none.",
        )
    decompressor = _DECOMPRESSOR_FACTORIES[encoding]()
    try:
        for raw_chunk in raw_chunks:
            chunk = decompressor.decompress(raw_chunk, _CHUNK_BYTES)
            yield chunk
            while len(chunk) == _CHUNK_BYTES and not decompressor.eof:
                # zlib hands back the input that it has not read, and zstd buffers it.
                chunk = decompressor.decompress(getattr(decompressor, "unconsumed_tail", b""), _CHUNK_BYTES)
                yield chunk
            if decompressor.unused_data:  # With a second stream, the upstream could read more than was fitted.
                break
        is_valid = decompressor.eof and not decompressor.unused_data
    except zlib.error, zstd.ZstdError, EOFError:
        is_valid = False
    if not is_valid:
        raise UndecodableBody(
            HTTPStatus.BAD_REQUEST,
            f"Content-Encoding is {encoding}, but the body is not exactly one {encoding} stream.",
        )
