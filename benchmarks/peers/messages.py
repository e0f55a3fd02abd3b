"""Datasets, Chat Completions messages, and a reference token count that does not use windowfit's counter.

The reference count covers only texts, tool calls and 4 tokens a message, so it never exceeds what OpenAI bills.
"""

import base64
import hashlib
import html
import json
import os
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

MODEL = "gpt-4o"
MESSAGE_OVERHEAD_TOKENS = 4
CACHE_DISCOUNT = 0.9
TIKTOKEN_CACHE_DIRECTORY = Path(__file__).parents[2] / ".cache" / "tiktoken"


class FunctionCall(NamedTuple):
    id: str
    name: str
    arguments: str


def iter_rows(dataset):
    with Path(os.environ["WINDOWFIT_DATA"], f"{dataset}.jsonl").open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def write_tiktoken_cache():
    """Write windowfit's vocabularies to a cache for tiktoken, which would download them, and set TIKTOKEN_CACHE_DIR."""
    from windowfit.counting import vocabulary

    TIKTOKEN_CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    os.environ["TIKTOKEN_CACHE_DIR"] = str(TIKTOKEN_CACHE_DIRECTORY)
    for name in vocabulary.PATTERNS:
        url = f"https://openaipublic.blob.core.windows.net/encodings/{name}.tiktoken"
        path = TIKTOKEN_CACHE_DIRECTORY / hashlib.sha1(url.encode()).hexdigest()
        if not path.exists():
            tokens = enumerate(vocabulary.load_tokens(name))
            path.write_bytes(b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in tokens))


@cache
def load_encoding():
    import tiktoken

    return tiktoken.encoding_for_model(MODEL)


def count_tokens(text):
    return len(load_encoding().encode_ordinary(text))


# Only the reference count is cached. The libraries get the uncached function.
count_cached_tokens = cache(count_tokens)


def count_messages(messages, count_text=count_cached_tokens):
    """Return the reference token count of `messages`."""
    texts = []
    for message in messages:
        texts.append(get_text(message))
        for call in get_tool_calls(message):
            texts += [call.name, call.arguments]
    return MESSAGE_OVERHEAD_TOKENS * len(messages) + sum(map(count_text, texts))


def _find_common_prefix(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    length = next((index for index, (left, right) in pairs if left != right), len(second))
    return first[:length]


def count_billed_tokens(previous_messages, messages):
    """Return the tokens of `messages`, with the discount on the prefix that they share with `previous_messages`.

    The prefix consists of whole messages, and the common start of the text of the first message that differs.
    """
    cached_tokens = 0
    for old, new in zip(previous_messages, messages, strict=False):
        if old != new:
            if old["role"] == new["role"]:
                cached_tokens += count_tokens(_find_common_prefix(get_text(old), get_text(new)))
            break
        cached_tokens += count_messages([new])
    return count_messages(messages) - CACHE_DISCOUNT * cached_tokens


def get_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def get_tool_calls(message):
    return [
        FunctionCall(call["id"], call["function"]["name"], call["function"]["arguments"])
        for call in message.get("tool_calls") or ()
    ]


def build_message(role, text, calls=()):
    message = {"role": role, "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
    return message


def copy_messages(messages):
    """Return a copy that shares no object with `messages`, strings included."""
    return json.loads(json.dumps(messages))


def find_request_ends(messages):
    """Return the index of each assistant message that is the response to a request."""
    return [
        end
        for end in range(1, len(messages))
        if messages[end - 1]["role"] in ("user", "tool") and messages[end]["role"] == "assistant"
    ]


def _iter_scalars(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_scalars(item)
    else:
        yield str(value)


def join_texts(messages):
    """Return the texts of `messages` and the decoded arguments of their tool calls."""
    arguments = [json.loads(call.arguments) for message in messages for call in get_tool_calls(message)]
    return "\n".join([*map(get_text, messages), *_iter_scalars(arguments)])


def remove_separators(text):
    """Return `text` without whitespace, punctuation and escapes, which quoting may change."""
    return re.sub(r"\\+[nrt]|\W", "", html.unescape(text))


def has_texts(messages, *expected_texts):
    """Return whether `messages` contain all of `expected_texts`, ignoring whitespace, punctuation and escapes."""
    content = remove_separators(join_texts(messages))
    return all(remove_separators(text) in content for text in expected_texts)
