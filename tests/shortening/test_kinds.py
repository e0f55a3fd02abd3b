"""Each kind of text keeps what the question needs, in a form that does not mislead."""

import argparse
import inspect
import json
import random
import re
import textwrap

import pytest

from windowfit.counting import get_token_counter
from windowfit.fitting.text.shortening import shorten_text

COUNTER = get_token_counter("gpt-4o", "openai-chat")


def shorten_within(text, max_tokens=300, query="", **options):
    excerpt = shorten_text(text, max_tokens, COUNTER, query, **options)
    assert COUNTER.count_upper_bound(excerpt) <= max_tokens
    return excerpt


def generate_pods(count=300):
    generator = random.Random(1)
    pods = [
        {"name": f"pod-{index:04}", "status": "Running", "memory": f"{generator.randint(100, 400)}Mi"}
        for index in range(count)
    ]
    pods[count // 2]["status"] = "Evicted"
    pods[count // 3]["memory"] = "9Gi"
    return pods


def format_rows(pods, template):
    return "".join(template.format(*row) for row in [pods[0], *[pod.values() for pod in pods]])


def format_records(pods, template):
    return "".join(template.format(**pod) for pod in pods)


def add_line_numbers(text, template="{:6}\t{}"):
    return "\n".join(template.format(number, line) for number, line in enumerate(text.split("\n"), 1))


RECORD_FORMATS = {
    "json": lambda pods: json.dumps({"data": {"pods": pods}}, indent=2),
    "json lines": lambda pods: "\n".join(map(json.dumps, pods)),
    "json mapping": lambda pods: json.dumps({pod["name"]: pod for pod in pods}),
    "json in a string": lambda pods: json.dumps({"content": [{"type": "text", "text": json.dumps(pods)}]}),
    "json in a tag": lambda pods: f"<result>{json.dumps(pods)}</result>\nTook 3 s",
    "numbered json": lambda pods: add_line_numbers(json.dumps(pods, indent=2)),
    "cut-off json": lambda pods: json.dumps(pods)[:-20],
    "python repr": repr,
    "csv": lambda pods: "\ufeff" + format_rows(pods, '{},"{}",{}\r\n'),
    "csv with empty rows": lambda pods: format_rows(pods, "{},{},{}\n").replace("pod-0040", ",,\n,,\npod-0040"),
    "tsv": lambda pods: format_rows(pods, "{}\t{}\t{}\n"),
    "markdown": lambda pods: format_rows(pods, "| {} | {} | {} |\n").replace("\n", "\n|---|---|---|\n", 1),
    "aligned": lambda pods: "<stdout>\n" + format_rows(pods, "{:12}{:10}{}\n") + "</stdout>\nExit code: 0",
    "yaml": lambda pods: "pods:\n" + format_records(pods, "- name: {name}\n  status: {status}\n  memory: {memory}\n"),
    "xml": lambda pods: (
        f"<pods>{format_records(pods, '<pod name="{name}"><status>{status}</status><memory>{memory}</memory></pod>')}"
    ),
    "html": lambda pods: "<html><table>" + format_rows(pods, "<tr><td>{}<td>{}<td>{}") + "</table></html>",
}


@pytest.mark.parametrize("format_name", RECORD_FORMATS)
def test_records_keep_the_rare_the_extreme_and_the_named_one_and_state_their_count(format_name):
    excerpt = shorten_within(RECORD_FORMATS[format_name](generate_pods()), 400, "Is pod-0222 fine?")
    for expected in ("pod-0150", "pod-0100", "pod-0222", "of 300 records", "Evicted ×1", "to 9Gi"):
        assert expected in excerpt


def test_json_keeps_its_envelope_its_positions_and_its_spelling_of_numbers():
    pods = generate_pods()
    excerpt = shorten_within(json.dumps({"pods": pods})[:-1] + ', "total": 1.10, "next": null}')
    assert '"total":1.10,"next":null' in excerpt
    position = 0
    for item in json.loads(excerpt)["pods"][:-1]:
        if isinstance(item, str):
            position += int(re.fullmatch(r"… (\d+) omitted", item).group(1))
        else:
            assert item == pods[position]
            position += 1
    assert position == len(pods)


def test_lossless_steps_come_first():
    pods = generate_pods(60)
    compact_tokens = COUNTER.count_upper_bound(json.dumps(pods, separators=(",", ":")))
    assert json.loads(shorten_within(json.dumps(pods, indent=2), compact_tokens)) == pods
    header, *rows = json.loads(shorten_within(json.dumps(pods), compact_tokens - 1))
    assert [dict(zip(header["columns"], row, strict=True)) for row in rows] == pods
    assert shorten_within("start\n" + "retrying\n" * 100 + "done", 60) == (
        "start\nretrying\n[… 99 repeats of this line omitted]\ndone"
    )
    matches = "".join(f"src/shop/billing/invoices/tax.py:{number}:x = 1\n" for number in range(1, 40))
    assert shorten_within(matches, 400).count("x = 1") == 39


def test_passages_in_json_keep_the_second_hop_with_its_id():
    filler = "Some rivers flow past the old market. Gardens line the road to the bridge in winter."
    records = [{"id": f"p{index}", "title": f"Topic {index}", "text": filler} for index in range(20)]
    records[7] |= {"title": "Ilse Varga", "text": f"Ilse Varga grew up in Szeged. {filler}"}
    records[15] |= {"title": "Salt Harbour", "text": f"Salt Harbour is a film directed by Ilse Varga. {filler}"}
    excerpt = json.loads(shorten_within(json.dumps(records), 110, "Where was the director of Salt Harbour raised?"))
    texts = {record["id"]: record["text"] for record in excerpt[:-1]}
    assert "Szeged" in texts["p7"]
    assert "directed by" in texts["p15"]


@pytest.mark.parametrize("template", ["{1}", "{:6}\t{}", "{:6}→{}", "{:05}| {}", "L{}: {}"])
def test_code_keeps_the_named_method_verbatim_under_its_class(template):
    source = add_line_numbers(inspect.getsource(argparse), template)
    method_lines, line_number = inspect.getsourcelines(argparse.ArgumentParser.add_subparsers)
    method = "\n".join(source.split("\n")[line_number - 1 :][: len(method_lines)])
    excerpt = shorten_within(source, 1500, '{"path": "argparse.py"}\nFix add_subparsers.', source_name="argparse.py")
    before, _ = excerpt.split(method)
    assert re.findall(r"class (\w+)", before)[-1] == "ArgumentParser"
    assert "class HelpFormatter" in before
    assert {line for line in excerpt.split("\n") if "omitted]" not in line} <= set(source.split("\n"))


@pytest.mark.parametrize(
    "definition",
    [
        "// Charges.\nfunc (s *Shop) chargeN(x int) error {\n\treturn s.next(N)\n}\n",
        "@Override\npublic List<Item> chargeN(int x) throws IOException {\n    return load(N);\n}\n",
        "static int chargeN(char *x)\n{\n#ifdef A\n    x++;\n#endif\n    return N;\n}\n",
        "export const chargeN = async (x: number) => {\n  return load(N);\n};\n",
        "pub fn chargeN(\n    x: u32,\n) -> u32 {\n    x + N\n}\n",
        "def chargeN(x)\n  total = x + N\n  total\nend\n",
    ],
)
def test_a_definition_is_found_in_other_languages(definition):
    source = "\n".join(definition.replace("N", str(number)) for number in range(200))
    assert definition.replace("N", "77") in shorten_within(source, 150, "Fix charge77.")


def test_code_that_is_mostly_documentation_is_still_code():
    documentation = "    It adds the fee to the total. The fee depends on the region and on the day.\n" * 8
    functions = [
        f'def add_fee_{number}(total):\n    """\n{documentation}    """\n    return total\n' for number in range(40)
    ]
    assert functions[17] in shorten_within("\n".join(functions), 300, "Fix add_fee_17.")


def test_the_ranges_of_omitted_code_are_exact():
    lines = inspect.getsource(textwrap).splitlines()
    restored = []
    for line in shorten_within("\n".join(lines), 400).split("\n"):
        if gap := re.fullmatch(r"\[… output lines (\d+)-(\d+) omitted\]", line):
            restored += lines[int(gap.group(1)) - 1 : int(gap.group(2))]
        else:
            restored.append(lines[len(restored)] if line == "[… 1 line omitted]" else line)
    assert restored == lines


def test_a_change_appears_under_its_own_file_and_hunk():
    lines = []
    for number in range(30):
        lines += [f"diff --git a/m{number}.py b/m{number}.py", f"--- a/m{number}.py", f"+++ b/m{number}.py"]
        lines += [f"@@ -{number},9 +{number},9 @@", *["-    total += 1", "+    total += 2"] * 20]
        if number == 17:
            lines.insert(-11, "-    raise PermissionError")
    before, _ = shorten_within("\n".join(lines), 400, "Explain the change.").split("PermissionError")
    assert re.findall(r"m\d+\.py", before)[-1] == "m17.py"
    assert re.findall(r"@@ -\d+", before)[-1] == "@@ -17"


def test_search_matches_keep_the_definition_and_count_the_files():
    lines = [f"src/m{number % 4}.py:{number}:    total = load_rate_{number}(order)" for number in range(400)]
    lines[250] = "src/m2.py:250:def load_rate_9(order):"
    excerpt = shorten_within("\n".join(lines), 200, "Where is load_rate_9 defined?")
    assert lines[250] in excerpt
    assert "src/m3.py ×100" in excerpt


@pytest.mark.parametrize(
    "event",
    [
        'Traceback (most recent call last):\n  File "tax.py", line 9, in get_rate\n    RATES[zone]\nKeyError: 7',
        "10:01:00,000 ERROR payment broke\njava.lang.IllegalStateException: closed\n\tat a.Pool.get(Pool.java:3)",
        "FAIL cart.test.js\n  cart sums its lines\n\n    Expected: 4250\n    Received: 4175",
        "10:01:00,000 INFO leader stepped down",
        "10:01:00,000 INFO GET /cart 503 20ms",
        "10:01:00,000 INFO GET /cart 200 91000ms",
    ],
)
@pytest.mark.parametrize("is_in_json", [False, True])
def test_a_log_keeps_its_unusual_event_and_its_outcome_without_a_query(event, is_in_json):
    lines = [f"10:00:{number % 60:02},000 INFO GET /cart 200 {number % 90}ms" for number in range(800)]
    text = "\n".join([*lines[:400], event, *lines[400:], "12 passed, 0 failed", "Exit code: 1"])
    excerpt = json.loads(shorten_within(json.dumps({"stdout": text})))["stdout"] if is_in_json else shorten_within(text)
    assert event in excerpt
    assert f"{event}\n[7" not in excerpt  # The count of the routine lines must not seem to be that of the event.
    assert "12 passed, 0 failed\nExit code: 1" in excerpt


def test_an_entry_of_several_lines_stays_together():
    entries = [f"commit a{number}f\nAuthor: Ann\n\n    Update page {number}\n" for number in range(200)]
    entries[99] = entries[99].replace("Update page 99", "Remove the retry limit")
    assert entries[99] in shorten_within("\n".join(entries), 120, "Which commit removed the retry limit?")


def test_html_loses_its_markup_unless_it_is_a_source_file():
    sections = [f"<h2>Depot {number}</h2>\n<p>It opens at {number}.</p>\n" for number in range(200)]
    sections[120] = "<h2>Vouchers</h2>\n<p>A voucher lasts <b>three</b> years &amp; a day.</p>\n"
    page = f"<!doctype html>\n<script>var voucher;</script>\n{''.join(sections)}"
    excerpt = shorten_within(page, 100, "How long does a voucher last?")
    assert "## Vouchers\n\nA voucher lasts three years & a day." in excerpt
    assert "<" not in excerpt
    assert "<b>three</b>" in shorten_within(page, 200, "How long does a voucher last?", source_name="index.html")


@pytest.mark.parametrize("has_line_numbers", [False, True])
@pytest.mark.parametrize("max_tokens", [60, 120, 250, 500])
def test_a_wrapped_sentence_is_never_split(has_line_numbers, max_tokens):
    grounds = ", ".join(f"nor under rule {word}" for word in ["one", "two", "six", "ten", "nine", "four"] * 5)
    clause = f"In no event, {grounds}, shall the Supplier be liable for damages."
    paragraphs = [f"The goods for site {number} are inspected by the manager on arrival." for number in range(80)]
    text = "TERMS AND CONDITIONS OF SALE\n\n" + "\n\n".join(
        textwrap.fill(paragraph, 60) for paragraph in [*paragraphs[:40], clause, *paragraphs[40:]]
    )
    excerpt = shorten_within(
        add_line_numbers(text) if has_line_numbers else text, max_tokens, "Is the Supplier liable?"
    )
    assert ("In no event" in excerpt) == ("liable" in excerpt)
    assert "liable" in excerpt or max_tokens < 500


def test_prose_without_a_query_is_sampled_throughout():
    text = "\n\n".join(f"Chapter {number} begins. " + "The road goes on past the mill. " * 9 for number in range(64))
    assert {"0", "16", "32", "48"} <= set(re.findall(r"Chapter (\d+)", shorten_within(text, 100)))


def test_a_scorer_finds_what_shares_no_word_with_the_query():
    def score_texts(question, texts):
        return ["fortnight" in text for text in texts]

    text = "The road goes on. " * 300 + "Money comes back within a fortnight. " + "The mill turns. " * 300
    assert "fortnight" in shorten_within(text, 40, "退款需要多少天？", scorer=score_texts)


def test_json_with_duplicate_keys_loses_no_member_without_a_marker():
    members = [f'    "set-cookie": "session{index}=value{index}"' for index in range(200)]
    excerpt = shorten_within("{\n" + ",\n".join(members) + "\n}", query="session77")
    assert "session77=value77" in excerpt
    assert "omitted" in excerpt
