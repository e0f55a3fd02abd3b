"""Questions about a long chat, and the conversion of a cut conversation to a context."""

import random

from peers.fitters import SlidingWindowFitter, WindowfitFitter
from peers.messages import build_message, count_messages, get_text, iter_rows
from peers.session import fit_once

from answers.cases import Case

QUESTIONS_PER_CHAT = 12
MAX_CONTEXT_TOKENS = 500
# LoCoMo's other categories need date arithmetic or outside knowledge, or have no answer.
GROUPS_BY_CATEGORY = {4: "one turn", 1: "several turns"}


def format_transcript(messages, question):
    """Return the texts of `messages` without `question`, each after its speaker's name if it has one."""
    lines = []
    for message in messages:
        text = get_text(message).removesuffix(question)
        if text:
            lines.append(f"{message['name']}: {text}" if "name" in message else text)
    return "\n".join(lines)


def build_cut_contexts(messages, question, max_tokens):
    """Return the transcript that windowfit and a sliding window each make of `messages`."""
    fitters = {"Sliding window": SlidingWindowFitter(), "windowfit": WindowfitFitter()}
    return {
        name: format_transcript(fit_once(fitter, messages, max_tokens), question) for name, fitter in fitters.items()
    }


def iter_chat_cases(seed):
    rng = random.Random(seed)
    for chat in iter_rows("chat_locomo"):
        messages = chat["messages"]
        rows = [row for row in chat["questions"] if row["category"] in GROUPS_BY_CATEGORY]
        for row in rng.sample(rows, QUESTIONS_PER_CHAT):
            question = build_message("user", row["question"])
            max_tokens = count_messages([question]) + MAX_CONTEXT_TOKENS
            evidence = [messages[index] for index in row["evidence"]]
            contexts = {
                "Only the evidence": format_transcript(evidence, row["question"]),
                **build_cut_contexts([*messages, question], row["question"], max_tokens),
            }
            yield Case(GROUPS_BY_CATEGORY[row["category"]], row["question"], str(row["answer"]), contexts)
