"""`overflow="stages"` and `on_length="outline"` against a real llama.cpp server with a window of 2,048 tokens.

The model is too small for its answers to be reliable, so the tests check what was sent, counted and returned.
"""

import json
import re
from itertools import pairwise

import httpx2
import openai
import pytest
from proxies import wait_for_records

from windowfit import Budget, Document, call, count, wrap
from windowfit.store import Store

CLAUSES = [f"Clause {number}. The tenant waters bed {number} each day." for number in range(1, 141)]
CONTRACT = "\n\n".join(CLAUSES)
QUESTION = "In one sentence, what must the tenant do each day?"
REPORT_PROMPT = "List three vegetables."
MAX_SECTIONS = 3
# The model ignores word limits, but it imitates these replies, which keeps its outline and its sections short.
SHORT_EXCHANGES = [
    {"role": "user", "content": "List three fruits."},
    {"role": "assistant", "content": "1. Apples\n2. Pears\n3. Plums"},
    {"role": "user", "content": "List three trees."},
    {"role": "assistant", "content": "1. Oak\n2. Ash\n3. Elm"},
]


class RecordingClient:
    """An unwrapped OpenAI client, with the prompt and the reply of each completion that the server returned to it."""

    def __init__(self, url):
        self.prompts = []
        self.completions = []
        http_client = httpx2.Client(event_hooks={"response": [self._record_response]}, timeout=600)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=http_client)

    def _record_response(self, response):
        if response.request.url.path.endswith("/chat/completions"):
            assert response.status_code == 200
            messages = json.loads(response.request.content)["messages"]
            self.prompts.append("\n".join(message["content"] for message in messages))
            self.completions.append(json.loads(response.read()))

    def sum_usage(self, key):
        return sum(completion["usage"][key] for completion in self.completions)

    def get_complete_replies(self):
        """Return the texts of the replies that were not truncated."""
        choices = [completion["choices"][0] for completion in self.completions]
        return [choice["message"]["content"].strip() for choice in choices if choice["finish_reason"] == "stop"]


@pytest.fixture
def recorder(llama):
    recorder = RecordingClient(llama.url)
    with recorder.client:
        yield recorder


def test_a_document_larger_than_the_window_is_read_in_stages(llama, recorder, tmp_path):
    budget = Budget(overflow="stages", tokenizer=llama.tokenizer)
    assert count(CONTRACT, budget).tokens > llama.window
    messages = [{"role": "user", "content": QUESTION}]
    with Store(tmp_path / "calls.db") as store:
        with call(documents=[Document(CONTRACT, id="lease")]) as scope:
            reply = wrap(recorder.client, budget, store=store).chat.completions.create(
                model=llama.model, messages=messages, max_tokens=40, temperature=0
            )
        [record] = wait_for_records(store)

    *stage_prompts, final_prompt = recorder.prompts
    assert all(any(clause in prompt for prompt in stage_prompts) for clause in CLAUSES)
    assert all(QUESTION in prompt for prompt in recorder.prompts)

    # The cuts map the whole document, without gaps, to the calls that read it.
    ranges = [tuple(map(int, re.fullmatch(r"lease\[(\d+):(\d+)\]", cut.place).groups())) for cut in scope.report.cuts]
    assert len(ranges) > 1
    assert (min(map(min, ranges)), max(map(max, ranges))) == (0, len(CONTRACT))
    assert all(not CONTRACT[end:start].strip() for (_, end), (start, _) in pairwise(ranges))

    *notes, _ = (completion["choices"][0] for completion in recorder.completions)
    complete_notes = [choice["message"]["content"].strip() for choice in notes if choice["finish_reason"] == "stop"]
    assert sum(text in final_prompt for text in complete_notes) >= len(ranges)
    assert reply.choices[0].message.content == recorder.completions[-1]["choices"][0]["message"]["content"] != ""

    assert (record["outcome"], record["rounds"]) == ("answered", len(recorder.completions))
    assert record["input_tokens"] == recorder.sum_usage("prompt_tokens") > llama.window
    assert record["output_tokens"] == recorder.sum_usage("completion_tokens")


@pytest.mark.parametrize("stream", [False, True])
def test_a_report_is_written_from_an_outline(llama, recorder, stream):
    budget = Budget(on_length="outline", max_rounds=MAX_SECTIONS, tokenizer=llama.tokenizer)
    messages = [*SHORT_EXCHANGES, {"role": "user", "content": REPORT_PROMPT}]
    with call() as scope:
        reply = wrap(recorder.client, budget).chat.completions.create(
            model=llama.model,
            messages=messages,
            max_tokens=500,
            temperature=0,
            stream=stream,
            stop=["\n4.", ".\n\n"],  # These end a list after three items, and prose after one paragraph.
            extra_body={"cache_prompt": False},  # The prompt cache changes greedy output.
        )
        if stream:
            text = "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
        else:
            text = reply.choices[0].message.content

    outline, *sections = recorder.get_complete_replies()
    assert 1 < len(sections) <= MAX_SECTIONS
    assert all(REPORT_PROMPT in prompt for prompt in recorder.prompts)

    # The reply has the sections in order, each under a heading that comes from the model's outline.
    headings = re.findall(r'Write only the section "(.*)", in at most', "\n".join(recorder.prompts))
    assert all(heading in outline.replace("**", "") for heading in headings)
    position = 0
    for heading, section in zip(headings, sections, strict=True):
        position = text.index(f"## {heading}\n\n", position)
        position = text.index(section.splitlines()[-1], position)

    assert (scope.record.outcome, scope.record.stop) == ("answered", "stop")
    assert scope.record.rounds == len(recorder.completions)
    assert scope.record.output_tokens == recorder.sum_usage("completion_tokens")
