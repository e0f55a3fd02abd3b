"""`windowfit replay`, on invented logs in each client's format."""

import copy
import json
from decimal import Decimal
from pathlib import Path

import pytest

from windowfit import InvalidInput, count
from windowfit.insight.replay import fit_step, parse_transcript, replay_transcripts

CLAUDE = "claude-sonnet-4-5"
TASK = "Rename the ledger module, and keep the public names."


def build_file_text(number):
    return "\n".join(f"def compute_total_{number}_{line}(rows): return sum(rows) + {line}" for line in range(40))


def build_claude_entry(entry_id, parent_id, role, content, **message_fields):
    message = {"role": role, "content": content, **message_fields}
    return {"type": role, "uuid": entry_id, "parentUuid": parent_id, "message": message}


def build_claude_call(entry_id, parent_id, message_id, **message_fields):
    block = {"type": "tool_use", "id": f"call_{entry_id}", "name": "Read", "input": {"path": f"{entry_id}.py"}}
    return build_claude_entry(entry_id, parent_id, "assistant", [block], id=message_id, model=CLAUDE, **message_fields)


def build_claude_result(entry_id, call_entry_id, text="ok"):
    block = {"type": "tool_result", "tool_use_id": f"call_{call_entry_id}", "content": text}
    return build_claude_entry(entry_id, call_entry_id, "user", [block])


def build_claude_log(call_count=20, **message_fields):
    entries = [{"type": "summary", "leafUuid": "x"}, build_claude_entry("r0", None, "user", TASK)]
    for number in range(1, call_count + 1):
        entries.append(build_claude_call(f"a{number}", f"r{number - 1}", f"m{number}", **message_fields))
        entries.append(build_claude_result(f"r{number}", f"a{number}", build_file_text(number)))
    return entries


def build_codex_item(**item):
    return {"type": "response_item", "payload": item}


def build_codex_message(role, text):
    block_type = "output_text" if role == "assistant" else "input_text"
    return build_codex_item(type="message", role=role, content=[{"type": block_type, "text": text}])


def build_codex_log(call_count=20):
    entries = [
        {"type": "session_meta", "payload": {"base_instructions": {"text": "You are a coding agent."}}},
        {"type": "turn_context", "payload": {"model": "gpt-5"}},
        build_codex_message("user", TASK),
    ]
    for number in range(call_count):
        entries += [
            build_codex_message("assistant", "Reading."),
            build_codex_item(type="function_call", call_id=f"c{number}", name="shell", arguments="{}"),
            {"type": "event_msg", "payload": {"type": "token_count", "info": None}},
            build_codex_item(type="function_call_output", call_id=f"c{number}", output=build_file_text(number)),
        ]
    return entries


def build_pi_log(call_count=20):
    messages = [{"role": "user", "content": TASK}]
    for number in range(call_count):
        call = {"type": "toolCall", "id": f"c{number}", "name": "read", "arguments": {"path": f"{number}.py"}}
        result = [{"type": "text", "text": build_file_text(number)}]
        messages.append({"role": "assistant", "model": CLAUDE, "content": [call], "stopReason": "toolUse"})
        messages.append({"role": "toolResult", "toolCallId": f"c{number}", "content": result})
    return [{"type": "session"}, *({"type": "message", "message": message} for message in messages)]


def build_request_log(call_count=20):
    return [call.build_request().raw_fields for call in parse_transcript(build_codex_log(call_count)).calls]


def write_log(entries, path="log.jsonl"):
    Path(path).write_text("".join(f"{json.dumps(entry)}\n" for entry in entries), encoding="utf-8")
    return path


def get_last_request(entries):
    return parse_transcript(entries).calls[-1].build_request().raw_fields


@pytest.mark.parametrize("build_log", [build_claude_log, build_codex_log, build_pi_log, build_request_log])
def test_each_log_is_replayed_within_each_budget(run_cli, build_log):
    replay = json.loads(run_cli("replay", write_log(build_log()), "--budgets", "4k,100k", "--json").stdout)
    large, small = (series["totals"] for series in replay["budgets"])
    assert replay["transcripts"][0]["call_count"] == 20
    assert large == replay["uncut"]["totals"]
    assert small["max_input_tokens"] <= 4000 < large["max_input_tokens"]
    assert small["user_messages"] == {"kept_count": small["cut_count"], "total_count": small["cut_count"]}
    assert small["cut_count"] > 10


def test_the_uncut_cost_reads_each_previous_request_from_the_cache():
    transcript = parse_transcript(build_claude_log(call_count=6, usage={"output_tokens": 50}))
    *_, previous, last = replay_transcripts([transcript], []).uncut.calls
    assert last.input_tokens == count(transcript.calls[-1].build_request().raw_fields).tokens
    assert last.cached_tokens == previous.input_tokens
    new_tokens = last.input_tokens - last.cached_tokens
    assert last.cost == (last.cached_tokens * Decimal("0.3") + new_tokens * Decimal("3.75") + 50 * 15) / 10**6


def test_a_reused_line_that_was_cut_is_reported():
    old_lines = "\n".join(build_file_text(number).splitlines()[20] for number in range(1, 21))
    edit = {"type": "tool_use", "id": "edit", "name": "Edit", "input": {"old": old_lines, "new": "x" * 30}}
    entries = [*build_claude_log(), build_claude_entry("end", "r20", "assistant", [edit], model=CLAUDE)]
    [series] = replay_transcripts([parse_transcript(entries)], [3000]).budgets
    assert series.totals.reused_lines.total_count == 20
    assert 0 < series.totals.reused_lines.kept_count < 20


def test_claude_code_parallel_calls_become_one_reply_and_one_result_message():
    entries = [
        build_claude_entry("u", None, "user", TASK),
        build_claude_call("a", "u", "m1"),
        build_claude_call("b", "a", "m1"),
        build_claude_result("rb", "b"),
        build_claude_result("ra", "a"),
        build_claude_call("c", "ra", "m2"),
    ]
    original_entries = copy.deepcopy(entries)
    messages = get_last_request(entries + entries)["messages"]
    assert [(message["role"], len(message["content"])) for message in messages] == [
        ("user", 1),
        ("assistant", 2),
        ("user", 2),
    ]
    assert entries == original_entries


def test_claude_code_subagents_rewinds_and_compactions_have_their_own_histories():
    entries = [
        *build_claude_log(call_count=3),
        build_claude_entry("side", None, "user", "Search."),
        build_claude_call("side_call", "side", "m_side"),
        build_claude_entry("rewind", "r1", "user", "Try again."),
        build_claude_entry("error", "rewind", "assistant", "API Error", model="<synthetic>"),
        build_claude_call("retry", "error", "m_retry"),
        {"type": "system", "subtype": "compact_boundary", "uuid": "boundary", "parentUuid": None},
        build_claude_entry("summary", "boundary", "user", "Summary."),
        build_claude_call("next", "summary", "m_next"),
    ]
    calls = parse_transcript(entries).calls
    assert [len(call.build_request().raw_messages) for call in calls] == [1, 3, 5, 1, 4, 1]


def test_codex_compactions_and_rollbacks_replace_the_history():
    summary = build_codex_message("user", "Summary.")["payload"]
    entries = [
        *build_codex_log(call_count=2),
        {"type": "compacted", "payload": {"message": "", "replacement_history": [summary]}},
        build_codex_message("user", "Undone."),
        build_codex_message("assistant", "Done."),
        {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}},
        build_codex_message("assistant", "Ready."),
    ]
    assert get_last_request(entries) == {
        "model": "gpt-5",
        "instructions": "You are a coding agent.",
        "input": [summary],
    }


def test_a_pi_compaction_keeps_the_messages_from_its_first_kept_entry():
    *entries, last_reply, _ = build_pi_log(call_count=4)
    compaction = {"type": "compaction", "summary": "Summary.", "firstKeptEntryIndex": 6}
    summary, call, result = get_last_request([*entries, compaction, last_reply])["messages"]
    assert summary["content"] == [{"type": "text", "text": "Summary."}]
    assert call["content"][0]["id"] == result["content"][0]["tool_use_id"] == "c2"


def test_one_request_is_replayed_reply_by_reply():
    requests = build_request_log(call_count=5)
    calls = parse_transcript(requests[-1:]).calls
    assert [call.build_request().raw_fields for call in calls] == requests
    assert [call.reply_messages for call in calls] == [call.reply_messages for call in parse_transcript(requests).calls]
    assert len(parse_transcript(requests[-1:], split_turns=False).calls) == 1


def test_unlogged_instructions_use_part_of_the_budget(run_cli):
    entries = build_claude_log(usage={"input_tokens": 3, "cache_creation_input_tokens": 6000})
    replay = replay_transcripts([parse_transcript(entries)], [5000, 9000])
    assert replay.uncut.calls[0].input_tokens == 6003
    fitted, refused = (series.totals for series in replay.budgets)
    assert 6003 < fitted.max_input_tokens <= 9000
    assert (refused.refused_count, refused.cost) == (20, replay.uncut.totals.cost)
    assert "At 5,000, 20 of 20 calls do not fit" in run_cli("replay", write_log(entries), "--budgets", "5k").stdout


def test_step_prints_the_fitted_request(run_cli):
    entries = build_codex_log()
    result = run_cli("replay", write_log(entries), "--max-input", 3000, "--step", 20)
    assert json.loads(result.stdout) == fit_step([parse_transcript(entries)], 20, 3000).request
    assert "from 1 to 20" in run_cli("replay", "log.jsonl", "--max-input", 3000, "--step", 21, exit_code=2).stderr
    assert "one budget" in run_cli("replay", "log.jsonl", "--step", 1, exit_code=2).stderr


def test_the_table_and_the_plot_cover_all_readable_files(run_cli):
    paths = [write_log(build_pi_log(), "pi.jsonl"), write_log([], "empty.jsonl"), write_log(build_codex_log())]
    result = run_cli("replay", *paths, "--budgets", "4k", "--plot", "plots/replay.svg")
    assert "pi.jsonl: pi, 20 calls, claude-sonnet-4-5\nlog.jsonl: Codex, 20 calls, gpt-5" in result.stdout
    assert "empty.jsonl contains no call to a model. The file is skipped." in result.stderr
    assert "<svg" in Path("plots/replay.svg").read_text(encoding="utf-8")


def test_a_log_that_is_still_being_written_is_read_up_to_its_last_complete_line(run_cli):
    text = "\ufeff" + "\r\n\r\n".join(map(json.dumps, build_codex_log(call_count=3)))
    Path("log.jsonl").write_bytes(text[:-20].encode())
    result = run_cli("replay", "log.jsonl")
    assert "3 calls" in result.stdout
    assert "the last line is incomplete" in result.stderr


@pytest.mark.parametrize("build_log", [build_claude_log, build_codex_log, build_pi_log, build_request_log])
@pytest.mark.parametrize("replacement", [None, 7, "text", [7], {"type": []}])
def test_any_malformed_value_is_ignored_or_raises_invalid_input(build_log, replacement):
    def iter_variants(value):
        yield replacement
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                for variant in iter_variants(value[key]):
                    changed = copy.copy(value)
                    changed[key] = variant
                    yield changed

    messages = []
    for entries in list(iter_variants(build_log(call_count=2)))[1:]:
        try:
            replay_transcripts([parse_transcript(entries, "broken.jsonl")], [100_000])
        except InvalidInput as error:
            messages.append(str(error))
    assert messages
    assert all(message.startswith("broken.jsonl") for message in messages)
