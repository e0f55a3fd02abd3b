"""Gemini's stream without `alt=sse`, divided at any byte."""

import json
import time
from itertools import batched

import pytest

from windowfit.formats.framing import JsonArray


def decode_stream(events, chunk_bytes):
    stream = json.dumps(events, indent=1, ensure_ascii=False).encode()
    framing = JsonArray()
    frames = [frame for chunk in batched(stream, chunk_bytes, strict=False) for frame in framing.feed(bytes(chunk))]
    assert b"".join(frame.raw for frame in frames + framing.flush()) == stream
    return [frame.event for frame in frames]


@pytest.mark.parametrize("chunk_bytes", [1, 2, 3, 7, 1000])
def test_braces_and_escapes_in_strings_do_not_end_a_frame(chunk_bytes):
    events = [{"text": '}"{ \\', "parts": [{"text": "潮\n}"}]}, {}, {"text": '\\"}'}]
    assert decode_stream(events, chunk_bytes) == events


def test_a_large_frame_in_small_chunks_is_decoded_in_linear_time():
    events = [{"text": ("x" * 499 + "}") * 8000}]
    start = time.process_time()
    assert decode_stream(events, 500) == events
    assert time.process_time() - start < 2
