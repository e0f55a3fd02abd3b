"""Generates large tool results with questions: from invented records, the standard library and Wikipedia passages."""

import ast
import csv
import difflib
import html
import io
import json
import sysconfig
import textwrap
from pathlib import Path
from typing import NamedTuple

from peers.messages import FunctionCall, build_message, iter_rows

MODULES = ("shutil", "argparse", "smtplib", "ftplib", "calendar", "statistics")
MIN_FUNCTION_NAME_LENGTH = 7
FUNCTION_LINE_COUNTS = range(4, 21)
LOG_TEMPLATES = (
    "INFO  {} GET /cart 200 {}ms",
    "INFO  {} POST /pay 200 {}ms",
    "WARN  {} retry after error, {}ms",
    "DEBUG {} cache hit {}",
)


class Question(NamedTuple):
    text: str
    facts: list[str]
    """What the model must receive to answer."""


class ToolOutput(NamedTuple):
    kind: str
    tool: str
    arguments: dict
    text: str
    questions: list

    def build_step(self):
        """Return the messages of the call and its result."""
        call = FunctionCall("call_1", self.tool, json.dumps(self.arguments))
        return [build_message("assistant", None, [call]), build_message("tool", self.text) | {"tool_call_id": call.id}]


class Function(NamedTuple):
    path: str
    name: str
    lines: list[str]


def sample_middle(rng, items, count):
    """Return a random sample that excludes the first and the last tenth of `items`."""
    margin = len(items) // 10
    return rng.sample(items[margin:-margin], count)


def generate_orders(rng, order_count):
    return [
        {
            "id": f"ord_{number}",
            "region": rng.choice(["eu-west", "us-east", "ap-south"]),
            "status": rng.choice(["shipped", "delivered", "packed"]),
            "total": round(rng.uniform(5, 400), 2),
            "latency_ms": rng.randint(40, 300),
        }
        for number in rng.sample(range(10**6, 10**7), order_count)
    ]


def format_json(orders):
    return json.dumps({"count": len(orders), "orders": orders})


def format_csv(orders):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, orders[0])
    writer.writeheader()
    writer.writerows(orders)
    return buffer.getvalue()


def generate_table(rng, kind, format_orders):
    orders = generate_orders(rng, 600)
    failed, slow, disputed, named = sample_middle(rng, orders, 4)
    failed["status"] = "failed"
    slow["latency_ms"] = rng.randint(20_000, 90_000)
    disputed["status"] = "chargeback"
    questions = [
        Question("Which order failed?", [failed["id"], "failed"]),
        Question("Which one took far longer than the others?", [slow["id"], str(slow["latency_ms"])]),
        Question("Did any customer dispute a payment with their bank?", [disputed["id"], "chargeback"]),
        Question(f"What is the total of {named['id']}?", [str(named["total"])]),
    ]
    return ToolOutput(kind, "list_orders", {}, format_orders(orders), questions)


def generate_log_lines(rng, request_ids):
    return [
        f"10:{index // 60:02}:{index % 60:02} {rng.choice(LOG_TEMPLATES).format(request_id, rng.randint(3, 900))}"
        for index, request_id in enumerate(request_ids)
    ]


def format_traceback(frame, exception):
    return (
        '\nTraceback (most recent call last):\n  File "app.py", line 31, in pay\n    charge(cart)\n'
        f"  {frame}\n    return RATES[zone]\n{exception}"
    )


def generate_log(rng):
    request_ids = [f"{rng.getrandbits(32):08x}" for _ in range(900)]
    lines = generate_log_lines(rng, request_ids)
    crash_index, lookup_index = sample_middle(rng, range(len(lines)), 2)
    frame = f'File "billing/tax.py", line {rng.randint(20, 400)}, in get_rate'
    exception = f"KeyError: 'zone_{rng.randint(10, 99)}'"
    lines[crash_index] += format_traceback(frame, exception)
    questions = [
        Question("Why did checkout crash, and where?", [frame, exception]),
        Question(f"What happened to request {request_ids[lookup_index]}?", [lines[lookup_index]]),
    ]
    return ToolOutput("log", "shell", {"command": "cat service.log"}, "\n".join(lines), questions)


def load_sources():
    """Return the source text of each of `MODULES` by file name."""
    directory = Path(sysconfig.get_paths()["stdlib"])
    return {f"{name}.py": (directory / f"{name}.py").read_text(encoding="utf-8") for name in MODULES}


def iter_short_functions(sources):
    """Yield each short function whose name is distinctive and unique in its file."""
    for path, source in sources.items():
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
        names = [node.name for node in nodes]
        source_lines = source.splitlines()
        for node in nodes:
            lines = source_lines[node.lineno - 1 : node.end_lineno]
            is_distinctive = len(node.name) >= MIN_FUNCTION_NAME_LENGTH and not node.name.startswith("__")
            if is_distinctive and names.count(node.name) == 1 and len(lines) in FUNCTION_LINE_COUNTS:
                yield Function(path, node.name, lines)


def generate_source_file(rng, path, source):
    functions = rng.sample(list(iter_short_functions({path: source})), 4)
    questions = [Question(f"There is a bug in {function.name}. Fix it.", function.lines) for function in functions]
    return ToolOutput("source", "read_file", {"path": path}, source, questions)


def format_definition_matches(sources):
    return "\n".join(
        f"{path}:{number}:{line}"
        for path, source in sources.items()
        for number, line in enumerate(source.splitlines(), 1)
        if "def " in line
    )


def generate_matches(rng, sources):
    questions = [
        Question(f"Where is {function.name} defined, and with which parameters?", [function.path, function.lines[0]])
        for function in rng.sample(list(iter_short_functions(sources)), 8)
    ]
    return ToolOutput(
        "grep", "shell", {"command": "grep -n 'def ' *.py"}, format_definition_matches(sources), questions
    )


def generate_diff(rng, sources):
    """Return a diff that adds a line to each short function."""
    edited_sources = dict(sources)
    questions = []
    for path, name, lines in iter_short_functions(sources):
        signature, *body = lines
        added_line = textwrap.indent(
            f"audit_event({rng.randint(10**4, 10**5)})", body[0].removesuffix(body[0].lstrip())
        )
        edited_sources[path] = edited_sources[path].replace("\n".join(lines), "\n".join([signature, added_line, *body]))
        questions.append(Question(f"What changed in {name}, and in which file?", [path, added_line]))
    diff_lines = []
    for path, source in sources.items():
        old_lines = source.splitlines(keepends=True)
        new_lines = edited_sources[path].splitlines(keepends=True)
        diff_lines += difflib.unified_diff(old_lines, new_lines, f"a/{path}", f"b/{path}")
    return ToolOutput("diff", "shell", {"command": "git diff"}, "".join(diff_lines), rng.sample(questions, 8))


def format_page(documents):
    """Return an HTML page with a style sheet, a menu, and a section for each distinct document."""
    passages = dict.fromkeys((document["title"], document["text"]) for document in documents)
    style = ".card{margin:0 auto}" * 60
    menu = "".join(f'<li class="menu-item"><a href="/wiki/page_{index}">Page {index}</a></li>' for index in range(80))
    sections = "".join(
        f'<section class="card"><h2>{html.escape(title)}</h2><p>{html.escape(text)}</p></section>'
        for title, text in passages
    )
    return (
        f"<!doctype html><html><head><style>{style}</style></head>"
        f"<body><nav><ul>{menu}</ul></nav><main>{sections}</main></body></html>"
    )


def generate_page(rng, dataset):
    rows = rng.sample(list(iter_rows(dataset)), 4)
    page = format_page(document for row in rows for document in row["documents"])
    questions = [Question(row["question"], row["evidence"]) for row in rows]
    return ToolOutput("html", "fetch_page", {"url": "https://example.com/wiki"}, page, questions)


def generate_outputs(rng):
    for _ in range(3):
        yield generate_table(rng, "json", format_json)
        yield generate_table(rng, "csv", format_csv)
        yield generate_log(rng)
    sources = load_sources()
    for path in list(sources)[:3]:
        yield generate_source_file(rng, path, sources[path])
    yield generate_matches(rng, sources)
    yield generate_diff(rng, sources)
    for dataset in ("rag_zh", "rag_ja", "rag_hi"):
        yield generate_page(rng, dataset)
