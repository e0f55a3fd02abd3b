import re
from functools import partial

import pytest
from conversations import APIS, generate_prose
from readers import create_question_sender, get_prompt_text, is_final, reply_with_notes, reply_with_section
from upstream import RawResponse, ScriptedReply, Upstream

from windowfit import Budget, ReplyCut, WindowfitError, call, count

BUDGET = Budget(window=2000, on_length="outline")
REPORT = "## Tides\n\nAll about Tides.\n\n## Ropes\n\nAll about Ropes.\n\n## Boats\n\nAll about Boats."
QUESTION = "Write a report on the harbour."


@pytest.fixture
def server():
    with Upstream(default=reply_with_section) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_the_sections_arrive_as_one_reply(server, api, stream):
    progress_steps = []
    with call(progress=lambda *step: progress_steps.append(step[:2])) as current_call:
        assert create_question_sender(api, server, BUDGET)(QUESTION, stream) == REPORT
    assert (current_call.record.rounds, current_call.record.stop) == (4, "stop")
    assert progress_steps == [(0, 5), (1, 5), (2, 4), (3, 4), (4, 4)]
    last = get_prompt_text(server.calls[-1])
    assert all(text in last for text in (QUESTION, "Tides\nRopes\nBoats", "All about Ropes."))
    assert "All about Tides." not in last


@pytest.mark.parametrize(
    "outline",
    [
        "Here is the outline:\n\n1. **Tides**\n   - high\n   - low\n2. **Ropes**\n3. **Boats**\n\nShall I go on?",
        "# The harbour\n\n## 1. Tides\n- high\n## 2. Ropes\n## 3. Boats",
        "**1. Tides**\n- high\n**2. Ropes**\n**3. Boats**",
        "1) Tides\r\n1.1 High\r\n2) Ropes\r\n3) Boats\r\n4) Boats",
        "The harbour\nSection 1: Tides\nSection 2: Ropes\nSection 3: Boats",
        "I. Tides\n   A. High\nII. Ropes\nIII. Boats",
        "- Tides\n- Ropes\n- Boats",
        "一、Tides\n二、Ropes\n三、Boats",
        "<think>1. No</think>Tides\n\nRopes\nBoats",
    ],
)
def test_common_outline_styles_are_parsed(server, outline):
    server.default = partial(reply_with_section, outline=outline)
    assert create_question_sender("openai-chat", server, BUDGET)(QUESTION) == REPORT


def test_too_many_headings_share_calls_and_none_is_lost(server):
    server.default = partial(
        reply_with_section, outline="\n".join(f"{number}. Berth {number}" for number in range(1, 11))
    )
    report = create_question_sender("openai-chat", server, BUDGET)(QUESTION)
    assert len(server.calls) == 1 + BUDGET.max_rounds
    assert re.findall(r"\d+", "".join(re.findall("All about.*", report))) == [str(number) for number in range(1, 11)]


def test_a_heading_is_not_written_twice(server):
    server.script += [reply_with_section, "### 1. Tides\nAll about Tides."]
    assert create_question_sender("openai-chat", server, BUDGET)(QUESTION) == REPORT


def test_a_cut_section_is_written_again_or_fails_the_whole(server):
    cut = ScriptedReply("All ab", stop="length")
    server.script += [reply_with_section, cut]
    assert create_question_sender("openai-chat", server, BUDGET)(QUESTION) == REPORT
    server.script += [reply_with_section, cut, cut]
    with pytest.raises(ReplyCut, match="section 1 of 3 was cut off"):
        create_question_sender("openai-chat", server, BUDGET)(QUESTION)


def test_a_failed_report_is_resumed_and_a_finished_one_is_written_anew(server):
    send_question = create_question_sender("openai-chat", server, BUDGET)
    server.script += [
        reply_with_section,
        reply_with_section,
        reply_with_section,
        RawResponse(503, {"error": {"message": "Busy."}}),
    ]
    with pytest.raises(Exception, match="Busy"):
        send_question(QUESTION)
    assert (send_question(QUESTION), len(server.calls)) == (REPORT, 5)
    assert (send_question(QUESTION), len(server.calls)) == (REPORT, 9)


def test_max_cost_is_checked_before_the_first_call(server):
    with pytest.raises(WindowfitError, match="Writing from an outline could cost"):
        create_question_sender("openai-chat", server, Budget(window=2000, on_length="outline", max_cost="0.02"))(
            QUESTION
        )
    assert not server.calls


@pytest.mark.parametrize("overflow", ["cut", "stages"])
@pytest.mark.parametrize("word_count", [1100, 9000])
def test_every_request_fits_beside_long_sources_and_long_sections(server, overflow, word_count):
    def reply_verbosely(received):
        if not is_final(received):
            return reply_with_notes(received, generate_prose(130))
        return (
            generate_prose(1500)
            if "Write only" in get_prompt_text(received)
            else "\n".join(f"{number}. {generate_prose(14, number)}" for number in range(4))
        )

    server.default = reply_verbosely
    with call(documents=[generate_prose(word_count)]):
        report = create_question_sender(
            "openai-chat", server, Budget(window=2000, on_length="outline", overflow=overflow)
        )(QUESTION)
    assert report.count(generate_prose(1500)) == 4
    assert max(count(received.json).upper for received in server.calls) <= 1600
