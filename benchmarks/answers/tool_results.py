"""Questions with short answers about one tool result. The sliding window keeps the start of the result."""

import json
import random
import re
from collections.abc import Callable
from typing import NamedTuple

from peers import tool_outputs
from peers.messages import build_message, count_messages
from peers.tool_outputs import ToolOutput

from answers.cases import Case, has_exact_value, has_matching_words
from answers.conversations import build_cut_contexts
from answers.documents import sample_questions

LARGE_RECORD_COUNT = 400
LARGE_RESULT_MAX_TOKENS = 300
# Small enough for the model to read uncut.
SMALL_RECORD_COUNT = 16
SMALL_RESULT_RATIO = 0.5
QUESTIONS_PER_KIND = 8


class Question(NamedTuple):
    text: str
    answer: str
    is_correct: Callable[[str, str], bool] = has_exact_value


def generate_table(rng, kind, format_orders, order_count):
    orders = tool_outputs.generate_orders(rng, order_count)
    failed, slow, named = rng.sample(orders, 3)
    failed["status"] = "failed"
    slow["latency_ms"] = rng.randint(20_000, 90_000)
    questions = [
        Question("What is the id of the order that failed?", failed["id"]),
        Question("What is the id of the order with the highest latency?", slow["id"]),
        Question(f"What is the total of {named['id']}?", str(named["total"])),
        Question(f"What is the region of {named['id']}?", named["region"]),
    ]
    return ToolOutput(kind, "list_orders", {}, format_orders(orders), questions)


def generate_log(rng, line_count):
    request_ids = [f"{rng.getrandbits(32):08x}" for _ in range(line_count)]
    lines = tool_outputs.generate_log_lines(rng, request_ids)
    crash_index, *lookup_indexes = rng.sample(range(line_count), 3)
    key = f"zone_{rng.randint(10, 99)}"
    line_number = str(rng.randint(40, 400))
    questions = [
        Question("Which key caused the KeyError?", key),
        Question("At which line of billing/tax.py was the error?", line_number),
    ]
    for index in lookup_indexes:
        timestamp, *_ = lines[index].split()
        questions.append(Question(f"At what time was request {request_ids[index]} logged?", timestamp))
    frame = f'File "billing/tax.py", line {line_number}, in get_rate'
    lines[crash_index] += tool_outputs.format_traceback(frame, f"KeyError: '{key}'")
    return ToolOutput("log", "shell", {"command": "cat service.log"}, "\n".join(lines), questions)


def generate_record_outputs(rng, record_count):
    for _ in range(QUESTIONS_PER_KIND // 4):
        yield generate_table(rng, "json", tool_outputs.format_json, record_count)
        yield generate_table(rng, "csv", tool_outputs.format_csv, record_count)
        yield generate_log(rng, 2 * record_count)


def generate_code_outputs(rng):
    sources = tool_outputs.load_sources()
    functions = rng.sample(list(tool_outputs.iter_short_functions(sources)), QUESTIONS_PER_KIND)
    questions = [Question(f"In which file is {function.name} defined?", function.path) for function in functions]
    yield tool_outputs.generate_matches(rng, sources)._replace(questions=questions)
    diff = tool_outputs.generate_diff(rng, sources)
    additions = re.findall(r"def (\w+).*\n\+ *audit_event\((\d+)\)", diff.text)
    questions = [
        Question(f"Which number does {name} pass to audit_event?", number)
        for name, number in rng.sample(additions, QUESTIONS_PER_KIND)
    ]
    yield diff._replace(questions=questions)


def generate_passage_outputs(seed):
    for row in sample_questions("hotpot", QUESTIONS_PER_KIND, seed):
        questions = [Question(row["question"], row["answer"], has_matching_words)]
        page = tool_outputs.format_page(row["documents"])
        yield ToolOutput("html", "fetch_page", {"url": "https://example.com/wiki"}, page, questions)
        results = [{"title": document["title"], "text": document["text"]} for document in row["documents"]]
        yield ToolOutput("search", "search", {}, json.dumps(results, ensure_ascii=False), questions)


def iter_output_cases(output, result_max_tokens):
    call, result = output.build_step()
    for text, answer, is_correct in output.questions:
        question = build_message("user", text)
        max_tokens = count_messages([question, call]) + result_max_tokens
        contexts = build_cut_contexts([question, call, result], text, max_tokens)
        yield Case(output.kind, text, answer, contexts, is_correct)


def iter_large_result_cases(seed):
    rng = random.Random(seed)
    outputs = [
        *generate_record_outputs(rng, LARGE_RECORD_COUNT),
        *generate_code_outputs(rng),
        *generate_passage_outputs(seed),
    ]
    for output in outputs:
        yield from iter_output_cases(output, LARGE_RESULT_MAX_TOKENS)


def iter_small_result_cases(seed):
    for output in generate_record_outputs(random.Random(seed), SMALL_RECORD_COUNT):
        _, result = output.build_step()
        for case in iter_output_cases(output, int(SMALL_RESULT_RATIO * count_messages([result]))):
            yield case._replace(contexts={"Uncut": output.text, **case.contexts})
