"""Requests are counted and cut by what the provider shows the model, which is not always what the body contains."""

import base64
import json

import pytest
from conversations import generate_png, generate_prose
from proxies import build_long_chat

from windowfit import Budget, DoesNotFit, Section, count, fit

CLAUDE = {"model": "claude-opus-5-6", "max_tokens": 200}
GPT = {"model": "gpt-6.2-sol"}
QUESTION = {"role": "user", "content": "Which berth is free?"}
REPLY = {"role": "assistant", "content": "Berth 4."}
COMPACTION = {"type": "compaction", "content": "The user asked about berths."}
LONG_TEXT = generate_prose(2000)


def build_step(call_id, content, **result_fields):
    call = {"type": "tool_use", "id": call_id, "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": call_id, "content": content, **result_fields}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def count_messages(messages, **fields):
    return count(CLAUDE | {"messages": messages, **fields}).tokens


def test_only_a_successful_compaction_for_claude_hides_the_messages_before_it():
    def count_after(block, **fields):
        return count_messages([*build_long_chat(), {"role": "assistant", "content": [block]}, QUESTION], **fields)

    assert count_after(COMPACTION) < 100
    assert count_after(COMPACTION | {"content": None}) > 1000
    assert count_after(COMPACTION, model="qwen3") > 1000


def test_a_cut_after_a_compaction_leaves_its_prefix_and_adds_text_where_the_model_reads_it():
    prefix = build_long_chat(5)
    steps = [message for index in range(30) for message in build_step(f"call_{index}", generate_prose(200, index))]
    steps[0]["content"].insert(0, COMPACTION)
    fitted = fit(CLAUDE | {"messages": [*prefix, *steps]}, Budget(max_input=2000), documents=["Berth 9 is free."])
    messages = fitted.request["messages"]
    assert messages[: len(prefix) + 1] == [*prefix, steps[0]]
    assert "Berth 9 is free." in json.dumps(messages[len(prefix) :])
    assert fitted.report.input_tokens == count(fitted.request).tokens


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": [COMPACTION]}, REPLY, QUESTION],
        [{"role": "assistant", "content": [COMPACTION]}, QUESTION],
        [{"role": "user", "content": [COMPACTION, {"type": "text", "text": QUESTION["content"]}]}],
    ],
)
def test_examples_go_between_a_compaction_block_and_the_question(messages):
    sent = fit(CLAUDE | {"messages": messages}, examples=[("Berth 1?", "Taken.")]).request["messages"]
    assert sent[0]["content"][0] == COMPACTION
    assert "Taken." in json.dumps(sent[1:-1])
    assert QUESTION["content"] in json.dumps(sent[-1])


def test_cleared_system_messages_take_no_tokens_and_are_dropped_with_their_turns():
    reminder = {"role": "system", "clear_at": "next_user_message", "content": LONG_TEXT}
    assert count_messages([QUESTION, reminder, REPLY, QUESTION]) == count_messages([QUESTION, REPLY, QUESTION])
    assert count_messages([QUESTION, reminder]) > 2000

    messages = []
    for index in range(100):
        messages += [{"role": "user", "content": generate_prose(40, index)}, reminder, REPLY]
    sent = fit(CLAUDE | {"messages": [*messages, QUESTION]}, Budget(max_input=1000)).request["messages"]
    indexes = [index for index, message in enumerate(sent) if message["role"] == "system"]
    assert 0 < len(indexes) < 20
    assert all((sent[index - 1]["role"], sent[index + 1]["role"]) == ("user", "assistant") for index in indexes)


def test_a_referenced_deferred_tool_is_counted_with_the_turn_that_loads_it():
    tools = [
        {"name": "read", "input_schema": {}},
        {"name": "moor", "description": LONG_TEXT, "input_schema": {}, "defer_loading": True},
    ]
    search = build_step("search", [{"type": "tool_reference", "tool_name": "moor"}])
    request = CLAUDE | {"tools": tools, "messages": [QUESTION, *search, REPLY, QUESTION]}
    assert count(request).tokens > 2000 > count_messages([QUESTION], tools=tools)
    fitted = fit(request, Budget(max_input=1500))
    assert count(fitted.request).upper == fitted.report.upper <= 1500


def test_the_steps_during_a_running_call_can_be_dropped_but_its_results_stay():
    tools = [{"name": "read", "input_schema": {}}, {"name": "wait", "type": "wait_20261101"}]
    start = build_step("build", "Started.", status="running")
    steps = [message for index in range(200) for message in build_step(f"call_{index}", generate_prose(20, index))]
    last_result = {"type": "tool_result", "tool_use_id": "build", "content": "Built.", "status": "completed"}
    steps[-1]["content"].append(last_result)
    sent = fit(CLAUDE | {"tools": tools, "messages": [QUESTION, *start, *steps]}, Budget(max_input=3000)).request
    assert sent["messages"][1:3] == start
    assert sent["messages"][-1] == steps[-1]


def test_a_thread_keeps_all_of_its_tools():
    tools = [{"name": f"read_{index}", "description": generate_prose(100), "input_schema": {}} for index in range(20)]
    request = CLAUDE | {"tools": tools, "messages": [QUESTION]}
    assert len(fit(request, Budget(max_input=1500)).request["tools"]) < 20
    with pytest.raises(DoesNotFit):
        fit(request | {"thread": {"type": "continue", "previous_message_id": "msg_1"}}, Budget(max_input=1500))


def test_openai_shows_the_description_of_a_deferred_function_but_not_its_parameters():
    def count_tool(tool):
        return count(GPT | {"input": "Hello.", "tools": [tool]}).upper

    function = {"type": "function", "name": "moor", "defer_loading": True}
    assert count_tool(function | {"description": LONG_TEXT}) > 2000
    assert count_tool(function | {"parameters": {"description": LONG_TEXT}}) < 100
    namespace = {"type": "namespace", "name": "port", "description": "Port operations."}
    assert count_tool(namespace | {"tools": [function | {"description": LONG_TEXT}]}) < 100
    assert count_tool(namespace | {"tools": [{"type": "function", "name": "moor", "description": LONG_TEXT}]}) > 2000
    chat_tool = {"type": "function", "function": {"name": "moor", "description": LONG_TEXT, "defer_loading": True}}
    assert count(GPT | {"messages": [QUESTION], "tools": [chat_tool]}).tokens > 2000


def test_single_function_built_in_tools_fit_a_small_budget():
    request = GPT | {"input": "Hello.", "tools": [{"type": "apply_patch"}, {"type": "shell"}, {"type": "tool_search"}]}
    assert not fit(request, Budget(max_input=3000)).changed


def test_a_tool_that_a_configuration_update_names_is_kept():
    tools = [{"type": "function", "name": f"read_{index}", "description": generate_prose(100)} for index in range(20)]
    update = {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "read_19"}]}}
    sent = fit(GPT | {"tools": tools, "input": [QUESTION, REPLY, update, QUESTION]}, Budget(max_input=600)).request
    assert "read_19" in [tool["name"] for tool in sent["tools"]]


@pytest.mark.parametrize(
    ("model", "context", "is_counted"),
    [
        ("gpt-5.5", "all_turns", True),
        ("gpt-5.5", "auto", False),
        ("gpt-5.6", "auto", True),
        ("gpt-5.6", "current_turn", False),
    ],
)
def test_reasoning_context_decides_whether_earlier_reasoning_counts(model, context, is_counted):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "A" * 20_000}
    request = {"model": model, "input": [QUESTION, reasoning, REPLY, QUESTION], "reasoning": {"context": context}}
    assert (count(request).tokens > 1000) is is_counted


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [QUESTION], "prediction": {"type": "content", "content": LONG_TEXT}},
        {"messages": [QUESTION], "prediction": {"type": "content", "content": [{"type": "text", "text": LONG_TEXT}]}},
        {"prompt": {"id": "pmpt_1", "variables": {"log": LONG_TEXT}}},
        {"prompt": {"id": "pmpt_1", "variables": {"log": {"type": "input_text", "text": LONG_TEXT}}}},
    ],
)
def test_a_prediction_and_prompt_variables_count_toward_the_budget(fields):
    assert count(GPT | fields).sections["instructions"] > 2000
    with pytest.raises(DoesNotFit):
        fit(GPT | fields, Budget(max_input=1000))


def test_video_frames_and_raw_audio_in_a_result_are_counted_as_media():
    ten_seconds = base64.b64encode(bytes(2 * 24_000 * 10)).decode()
    audio = {
        "type": "input_audio",
        "audio_url": f"data:audio/pcm;base64,{ten_seconds}",
        "format": {"sample_rate": 24_000},
    }
    assert 100 <= count(GPT | {"input": [{"role": "user", "content": [audio]}]}).tokens < 120

    frames = [{"image_url": f"data:image/png;base64,{generate_png(640)}", "timestamp_seconds": 0}] * 5
    output = {"type": "video_read_call_output", "call_id": "call_1", "output": {"frames": frames}}
    assert 5 * 480 < count(GPT | {"input": [output]}).tokens < 5 * 520


def test_a_data_url_in_text_or_arguments_is_counted_as_text():
    url = f"data:image/png;base64,{base64.b64encode(LONG_TEXT.encode()).decode()}"
    for item in ({"type": "mcp_call", "output": url}, {"type": "future_call", "arguments": {"image_url": url}}):
        assert count(GPT | {"input": [item]}).tokens > count(url, **GPT).tokens


def test_a_gemini_video_is_counted_by_its_frame_rate_and_its_clip():
    def count_video(**metadata):
        part = {"fileData": {"fileUri": "files/clip", "mimeType": "video/mp4"}, "videoMetadata": metadata}
        return count({"contents": [{"parts": [part]}]}, model="gemini-3.8-flash").tokens

    assert count_video(fps=0.5) < count_video() < count_video(fps=24) / 20
    assert count_video(startOffset="10s", endOffset="610s") == pytest.approx(10 * count_video(), rel=0.01)


@pytest.mark.parametrize(
    ("fields", "key"),
    [
        ({"input": [QUESTION]}, "max_output_tokens"),
        ({"messages": [QUESTION]}, "max_tokens"),
        ({"messages": [QUESTION], "max_tokens": 10}, "n_predict"),
    ],
)
@pytest.mark.parametrize("limit", [-1, 0])
def test_an_output_limit_that_means_unlimited_is_replaced_under_max_cost(fields, key, limit):
    fitted = fit({"model": "gpt-4o", **fields, key: limit}, Budget(max_cost=0.01))
    assert 0 < fitted.request[key] <= 1000
    assert fitted.request.items() >= fields.items()


@pytest.mark.parametrize(
    ("model", "key"),
    [("chat-latest", "max_completion_tokens"), ("azure/o3", "max_completion_tokens"), ("gpt-oss:20b", "max_tokens")],
)
def test_the_output_limit_is_written_in_the_field_that_the_model_accepts(model, key):
    request = {"model": model, "messages": [QUESTION]}
    assert fit(request, Budget(window=100_000, output=500)).request == request | {key: 500}


def test_a_fallback_to_a_reasoning_model_renames_the_output_limit():
    request = {"model": "gpt-4", "max_tokens": 100, "messages": [{"role": "user", "content": generate_prose(9000)}]}
    sent = fit(request, Budget(fallback_models=["gpt-5"])).request
    assert (sent.get("max_tokens"), sent["max_completion_tokens"]) == (None, 100)


@pytest.mark.parametrize(("model", "minimum"), [("gemini-2.5-flash-lite", 512), ("gemini-2.5-pro", 128)])
def test_a_lowered_thinking_budget_keeps_the_models_minimum(model, minimum):
    config = {"max_output_tokens": 60_000, "thinking_config": {"thinking_budget": 1024}}
    fitted = fit(
        {"model": model, "contents": "Hello.", "config": config}, Budget(sections={"output": Section(max=2000)})
    )
    assert fitted.request["config"]["thinking_config"]["thinking_budget"] == minimum
