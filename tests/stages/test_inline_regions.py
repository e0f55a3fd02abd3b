"""`inline_documents` in live calls: through `wrap`, with either overflow policy."""

import httpx
import pytest
from conversations import APIS, generate_prose
from readers import create_question_sender, get_prompt_text, reply_with_notes
from upstream import Upstream

from windowfit import Budget, DoesNotFit, call, wrap

PASSAGES = [generate_prose(200, seed) for seed in range(30)]
PASSAGES[11] += " The password is SECRET-1."
PREFIX = "Use the context.\n<context>\n"
SUFFIX = "\n</context>\nWhat is the password?"
PROMPT = PREFIX + "\n\n".join(PASSAGES) + SUFFIX


@pytest.mark.parametrize("overflow", ["cut", "stages"])
@pytest.mark.parametrize("api", APIS)
def test_evidence_in_a_region_reaches_the_final_request(api, overflow):
    budget = Budget(window=2000, overflow=overflow, inline_documents=["context"])
    with Upstream(default=reply_with_notes) as server, call() as current_call:
        answer = create_question_sender(api, server, budget)(PROMPT)

    assert answer == "Answer: SECRET-1"
    assert PREFIX in get_prompt_text(server.calls[-1])
    assert SUFFIX in get_prompt_text(server.calls[-1])
    assert {cut.section for cut in current_call.report.cuts} == {"documents"}
    if overflow == "stages":
        sent_text = "".join(map(get_prompt_text, server.calls))
        assert all(passage in sent_text for passage in PASSAGES)


def test_refusal_in_stages_names_the_tag():
    with Upstream() as server:
        client = wrap(server.register_client(httpx.Client()), Budget(window=2000, overflow="stages"))
        messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": "Hello"}]
        with pytest.raises(DoesNotFit, match='"context" to `inline_documents`'):
            client.post(f"{server.url}/v1/chat/completions", json={"model": "gpt-4o", "messages": messages})
