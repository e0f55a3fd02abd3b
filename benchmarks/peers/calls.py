"""Validity, cost and speed over the last calls of the longest chats and tool loops.

The budget is the system prompt plus 40% of the rest of the conversation.
"""

import random
import resource
from collections import defaultdict
from statistics import fmean, median, quantiles

from peers.cells import format_percent, format_size_cells
from peers.messages import (
    build_message,
    count_billed_tokens,
    count_messages,
    find_request_ends,
    get_text,
    get_tool_calls,
    has_texts,
    iter_rows,
    load_encoding,
)
from peers.session import Session, fit_once

DATASETS = ("chat_locomo", "agent_swe", "agent_airline")
CONVERSATION_COUNT = 5
MAX_CALLS = 40
MAX_QUESTIONS = 30
BUDGET_RATIO = 0.4
# The timing of a conversation stops once its turns after the first have taken this long.
MAX_TIMED_MS = 500


def load_conversations(dataset):
    return sorted(iter_rows(dataset), key=lambda row: len(row["messages"]))[-CONVERSATION_COUNT:]


def get_max_tokens(messages):
    system_tokens = count_messages([message for message in messages[:1] if message["role"] == "system"])
    return system_tokens + int(BUDGET_RATIO * (count_messages(messages) - system_tokens))


def list_requests(messages, max_tokens):
    """Return the messages of each of the last requests that exceed `max_tokens`."""
    requests = [messages[:end] for end in find_request_ends(messages)[-MAX_CALLS:]]
    return [request for request in requests if count_messages(request) > max_tokens]


def is_valid(messages):
    """Return whether there is a non-system message, and tool calls and their results are paired and adjacent."""
    pending_ids = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in pending_ids:
                return False
            pending_ids.remove(message["tool_call_id"])
        elif pending_ids:
            return False
        else:
            pending_ids = [call.id for call in get_tool_calls(message)]
    return not pending_ids and any(message["role"] != "system" for message in messages)


def replay_calls(fitter, messages, max_tokens, samples):
    """Fit the last requests of a conversation, and append the measurements to the lists in `samples`."""
    session = Session(fitter, max_tokens)
    previous_output = None
    for request in list_requests(messages, max_tokens):
        initial_summarizer_tokens = fitter.summarizer_tokens
        output = session.fit_messages(request)
        question = next(message for message in reversed(request) if message["role"] == "user")
        samples["invalid"].append(not is_valid(output))
        samples["question_lost"].append(not has_texts(output, get_text(question)))
        samples["size"].append(count_messages(output) / max_tokens)
        if previous_output is not None:
            summarizer_tokens = fitter.summarizer_tokens - initial_summarizer_tokens
            samples["billed"].append((count_billed_tokens(previous_output, output) + summarizer_tokens) / max_tokens)
        previous_output = output


def replay_questions(fitter, messages, questions, max_tokens, samples):
    """Append to `samples` whether each question's evidence is kept when it is asked after `messages`."""
    # A random sample, because the questions are sorted by the position of their evidence.
    for case in random.Random(0).sample(questions, min(MAX_QUESTIONS, len(questions))):
        output = fit_once(fitter, [*messages, build_message("user", case["question"])], max_tokens)
        samples["evidence"].append(has_texts(output, *(messages[index]["content"] for index in case["evidence"])))


def iter_count_errors(fitter):
    """Yield the error in percent against OpenAI's billed count, for each request without attachments."""
    for row in iter_rows("counts"):
        request = row["request"]
        is_gpt4 = (row["provider"], row["api"]) == ("openai", "openai-chat") and request["model"].startswith("gpt-4")
        if is_gpt4 and all(isinstance(message.get("content"), str | None) for message in request["messages"]):
            yield 100 * abs(fitter.count_request(request) / row["input_tokens"] - 1)


def measure_calls(fitter):
    samples = defaultdict(list)
    for dataset in DATASETS:
        for row in load_conversations(dataset):
            max_tokens = get_max_tokens(row["messages"])
            replay_calls(fitter, row["messages"], max_tokens, samples)
            replay_questions(fitter, row["messages"], row.get("questions", []), max_tokens, samples)
    errors = list(iter_count_errors(fitter))
    *_, p90_error = quantiles(errors, n=10)
    return {
        f"Count error, median and P90 of {len(errors)}, %": f"{median(errors):.0f}, {p90_error:.0f}",
        f"Invalid requests, of {len(samples['invalid'])}": sum(samples["invalid"]),
        "Questions lost": sum(samples["question_lost"]),
        f"Evidence kept, of {len(samples['evidence'])}, %": format_percent(samples["evidence"]),
        **format_size_cells(samples["size"]),
        "Bill, % of the budget": format_percent(samples["billed"]),
    }


def time_conversation(fitter, messages):
    """Return the CPU time of each request, in milliseconds."""
    max_tokens = get_max_tokens(messages)
    session = Session(fitter, max_tokens)
    for request in list_requests(messages, max_tokens):
        session.fit_messages(request)
        if sum(session.durations_ms[1:]) > MAX_TIMED_MS:
            break
    return session.durations_ms


def measure_speed(fitter):
    if fitter.needs_tiktoken_encodings:
        load_encoding()
    warm_up_messages = [
        build_message(role, f"Warm up {index}. " * 40) for index in range(9) for role in ("assistant", "user")
    ]
    fit_once(fitter, warm_up_messages, 900)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    first_cells = {}
    next_cells = {}
    for dataset in DATASETS:
        first_durations = []
        next_durations = []
        for row in load_conversations(dataset):
            durations = time_conversation(fitter, row["messages"])
            first_durations += durations[:1]
            next_durations += durations[1:]
        _, _, short_name = dataset.partition("_")
        first_cells[f"First call, {short_name}"] = f"{fmean(first_durations):,.1f}"
        next_cells[f"Next turn, {short_name}"] = f"{fmean(next_durations):,.1f}"
    return first_cells | next_cells | {"Import": f"{fitter.import_ms:,.0f}", "Memory, MB": f"{megabytes:.0f}"}
