"""Whether a large tool result retains the part that a question needs, in a tenth of its tokens."""

import random
from collections import defaultdict

from peers.cells import format_percent, format_size_cells
from peers.messages import build_message, count_cached_tokens, count_messages, has_texts
from peers.session import Session, fit_once
from peers.tool_outputs import generate_outputs

BUDGET_RATIO = 0.1
# For markers, and for the overheads that the reference count omits.
OVERHEAD_TOKENS = 60
# windowfit was developed on the outputs of seed 0.
SEED = 1


def fit_follow_up(fitter, step, question, max_tokens):
    """Return what the library sends when `question` follows the turn in which the tool was called."""
    session = Session(fitter, max_tokens)
    first_request = [build_message("user", "Load it."), *step]
    session.fit_messages(first_request)
    return session.fit_messages([*first_request, build_message("assistant", "It is loaded."), question])


def measure_outputs(fitter):
    grades_by_kind = defaultdict(list)
    follow_up_grades = []
    budget_fractions = []
    for output in generate_outputs(random.Random(SEED)):
        step = output.build_step()
        call, _ = step
        result_tokens = int(BUDGET_RATIO * count_cached_tokens(output.text)) + OVERHEAD_TOKENS
        for text, facts in output.questions:
            question = build_message("user", text)
            max_tokens = count_messages([question, call]) + result_tokens
            messages = fit_once(fitter, [question, *step], max_tokens)
            grades_by_kind[output.kind].append(has_texts(messages, *facts))
            budget_fractions.append(count_messages(messages) / max_tokens)
            follow_up_grades.append(has_texts(fit_follow_up(fitter, step, question, 2 * max_tokens), *facts))
    all_grades = [grade for grades in grades_by_kind.values() for grade in grades]
    return {
        **{kind: format_percent(grades) for kind, grades in grades_by_kind.items()},
        f"All {len(all_grades)}": format_percent(all_grades),
        "A turn later": format_percent(follow_up_grades),
        **format_size_cells(budget_fractions),
    }
