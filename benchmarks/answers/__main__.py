"""Print a small model's accuracy on windowfit's prompts and on the alternatives.

WINDOWFIT_DATA=DIRECTORY make answers
WINDOWFIT_DATA=DIRECTORY PYTHONPATH=benchmarks .cache/answers/bin/python -m answers MODEL PART...
"""

import argparse
import os
from collections import defaultdict
from statistics import fmean

from harness import print_row
from peers.cells import format_percent
from peers.messages import count_tokens, write_tiktoken_cache

from answers.conversations import iter_chat_cases
from answers.documents import iter_document_cases
from answers.reader import open_reader
from answers.tool_results import iter_large_result_cases, iter_small_result_cases
from windowfit.insight.curves import intervals

PARTS = {
    "documents": iter_document_cases,
    "large-results": iter_large_result_cases,
    "small-results": iter_small_result_cases,
    "chats": iter_chat_cases,
}


def grade_cases(cases, answer_question, show_errors):
    """Return, for each method, whether the answer to each of `cases` is correct."""
    grades = defaultdict(list)
    for case in cases:
        answers = {method: answer_question(case.question, context) for method, context in case.contexts.items()}
        for method, answer in answers.items():
            grades[method].append(case.is_correct(answer, case.expected_answer))
        if show_errors and not grades["windowfit"][-1]:
            print(f"--- {case.question}\nExpected {case.expected_answer!r}: {answers}\n{case.contexts['windowfit']}\n")
    return grades


def format_lead(baseline_grades, windowfit_grades):
    low, high = intervals.estimate_paired_difference(baseline_grades, windowfit_grades)
    return f"{100 * (fmean(windowfit_grades) - fmean(baseline_grades)):+.1f} ({100 * low:+.0f} to {100 * high:+.0f})"


def print_results(cases, grades):
    indexes_by_group = defaultdict(list)
    for index, case in enumerate(cases):
        indexes_by_group[case.group].append(index)
    print_row("Right answers, %", "Tokens", *indexes_by_group, f"All {len(cases)}", "windowfit's lead (95% interval)")
    print("|---" + "|--:" * (len(indexes_by_group) + 3) + "|")
    for method, method_grades in grades.items():
        print_row(
            method,
            f"{fmean(count_tokens(case.contexts[method]) for case in cases):,.0f}",
            *(format_percent([method_grades[index] for index in indexes]) for indexes in indexes_by_group.values()),
            f"{100 * fmean(method_grades):.1f}",
            "" if method == "windowfit" else format_lead(method_grades, grades["windowfit"]),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hugging Face name: an extractive reader or a sequence-to-sequence model")
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--seed", type=int, default=0, help="selects the questions and generates the tool results")
    parser.add_argument("--show-errors", action="store_true", help="print windowfit's prompts with wrong answers")
    arguments = parser.parse_args()
    if not os.environ.get("WINDOWFIT_DATA"):
        print("Skipped: set WINDOWFIT_DATA")
        return
    write_tiktoken_cache()
    with open_reader(arguments.model) as answer_question:
        for name in arguments.parts:
            print(f"\n== {name}, {arguments.model}\n", flush=True)
            cases = list(PARTS[name](arguments.seed))
            print_results(cases, grade_cases(cases, answer_question, arguments.show_errors))


if __name__ == "__main__":
    main()
