"""The baseline that applications write themselves: keep the newest messages that fit."""

from peers.messages import count_messages, count_tokens, get_text, load_encoding

TRUNCATION_MARKER = "\n[truncated]"


def apply_sliding_window(messages, max_tokens):
    """Return the system messages, the last user message, and the newest other messages that fit `max_tokens`.

    A tool call stays with its results. If the last results do not fit, they keep their first tokens.
    """
    question_index = max(index for index, message in enumerate(messages) if message["role"] == "user")
    kept_by_index = {
        index: message
        for index, message in enumerate(messages)
        if message["role"] == "system" or index == question_index
    }
    available_tokens = max_tokens - count_messages(list(kept_by_index.values()), count_tokens)
    end = len(messages)
    for start in reversed(range(len(messages))):
        if messages[start]["role"] == "tool":
            continue
        if start not in kept_by_index:
            group = messages[start:end]
            group_tokens = count_messages(group, count_tokens)
            if group_tokens > available_tokens:
                if end == len(messages):
                    kept_by_index.update(enumerate(_truncate_results(group, available_tokens), start))
                break
            available_tokens -= group_tokens
            kept_by_index.update(enumerate(group, start))
        end = start
    return [kept_by_index[index] for index in sorted(kept_by_index)]


def _truncate_results(group, max_tokens):
    """Return a call and the start of each of its results within `max_tokens`, or nothing if the call is too large."""
    call, *results = group
    markers = [result | {"content": TRUNCATION_MARKER} for result in results]
    text_tokens = max_tokens - count_messages([call, *markers], count_tokens)
    if not results or text_tokens < 0:
        return []
    return [call, *(_truncate_message(result, text_tokens // len(results)) for result in results)]


def _truncate_message(message, max_tokens):
    encoding = load_encoding()
    tokens = encoding.encode_ordinary(get_text(message))
    if len(tokens) <= max_tokens:
        return message
    return message | {"content": encoding.decode(tokens[:max_tokens], errors="ignore") + TRUNCATION_MARKER}
