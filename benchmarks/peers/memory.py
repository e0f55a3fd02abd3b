"""Whether a long chat retains what the user stated, requested and later corrected, in a tenth of its tokens."""

from collections import defaultdict

from peers.cells import format_percent, format_size_cells
from peers.messages import build_message, count_messages, has_texts, iter_rows
from peers.session import fit_once

BUDGET_RATIO = 0.1
LABELS_BY_KIND = {"fact": "Facts", "instruction": "Instructions", "update": "Updated values"}


def measure_memory(fitter):
    samples = defaultdict(list)
    for chat in iter_rows("chat_beam"):
        messages = chat["messages"]
        for case in chat["questions"]:
            question = build_message("user", case["question"])
            max_tokens = int(BUDGET_RATIO * count_messages(messages)) + count_messages([question])
            output = fit_once(fitter, [*messages, question], max_tokens)
            is_kept = has_texts(output, *(messages[index]["content"] for index in case["evidence"]))
            samples[case["kind"]].append(is_kept)
            samples["size"].append(count_messages(output) / max_tokens)
            if case["superseded"]:
                has_old_value = any(has_texts(output, messages[index]["content"]) for index in case["superseded"])
                samples["stale"].append(has_old_value and not is_kept)
    return {
        **{
            f"{label}, of {len(samples[kind])}, %": format_percent(samples[kind])
            for kind, label in LABELS_BY_KIND.items()
        },
        "Old value without its update, %": format_percent(samples["stale"]),
        **format_size_cells(samples["size"]),
    }
