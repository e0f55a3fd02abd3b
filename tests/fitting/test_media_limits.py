import base64
import json
import random
from itertools import pairwise

import pytest
from conversations import APIS, MODELS, TURN_FIELDS, Assistant, ToolStep, User, build_request_body, generate_png
from providers import find_violations

from windowfit import Budget, DoesNotFit, count, fit

PNG = generate_png(512)


def build_image(index, padding_bytes=0):
    """Return a distinct PNG in base64. Decoders ignore the bytes after its last chunk."""
    return base64.b64encode(base64.b64decode(PNG) + random.Random(index).randbytes(8 + padding_bytes)).decode()


def build_chat(api, images):
    turns = []
    for index, image in enumerate(images):
        turns += [User(f"Screen {index}.", image), Assistant(f"Checked screen {index}.")]
    return build_request_body(api, turns[:-1])


def build_tool_loop(api, images):
    """Return a tool loop in which each result has one of `images`."""
    body = build_request_body(
        api, [User("Check each screen."), *(ToolStep([f"Step {i}."]) for i in range(len(images)))]
    )
    remaining_images = iter(images)
    for message in body[TURN_FIELDS[api]]:
        if message.get("type") == "function_call_output":
            image = {"type": "input_image", "image_url": f"data:image/png;base64,{next(remaining_images)}"}
            message["output"] = [{"type": "input_text", "text": message["output"]}, image]
        for block in message.get("parts") or message.get("content") or ():
            if isinstance(block, dict) and block.get("type") == "tool_result":
                source = {"type": "base64", "media_type": "image/png", "data": next(remaining_images)}
                block["content"] = [
                    {"type": "text", "text": json.dumps(block["content"])},
                    {"type": "image", "source": source},
                ]
            elif isinstance(block, dict) and "functionResponse" in block:
                blob = {"mimeType": "image/png", "displayName": "screen.png", "data": next(remaining_images)}
                block["functionResponse"]["parts"] = [{"inlineData": blob}]
                block["functionResponse"]["response"]["screen"] = {"$ref": "screen.png"}
    return body


def list_sent_indexes(fitted, images):
    text = json.dumps(fitted.request)
    return [index for index, image in enumerate(images) if image in text]


@pytest.mark.parametrize("api", APIS)
def test_the_oldest_images_go_in_steps_and_the_task_keeps_its_image(api):
    images = list(map(build_image, range(16)))
    request = build_chat(api, images[:11])
    fitted = fit(request, Budget(max_images=10), api=api)
    assert list_sent_indexes(fitted, images) == [0, *range(6, 11)]
    assert json.dumps(fitted.request).count("[image omitted]") == 5
    assert request == build_chat(api, images[:11])
    assert not find_violations(api, request, fitted.request)
    (cut,) = fitted.report.cuts
    assert (cut.action, cut.reason) == ("replaced", "5 old attachments, over the limit of 10 images")
    assert cut.before > cut.after

    later = fit(build_chat(api, images[:15]), Budget(max_images=10), api=api)
    messages = fitted.request[TURN_FIELDS[api]]
    assert later.request[TURN_FIELDS[api]][: len(messages)] == messages


@pytest.mark.parametrize("api", ["anthropic", "openai-responses", "gemini"])
def test_the_byte_limit_holds_in_a_tool_loop(api):
    images = [build_image(index, 30_000) for index in range(12)]
    request = build_tool_loop(api, images)
    fitted = fit(request, Budget(max_request_bytes=300_000), api=api)
    text = json.dumps(fitted.request)
    assert len(text) <= 300_000
    assert images[-1] in text
    assert all(f"Step {index}." in text for index in range(12))
    assert text.count("$ref") == text.count("inlineData")
    assert not find_violations(api, request, fitted.request)


@pytest.mark.parametrize(("side", "image_count", "expected_count"), [(32, 100, 100), (32, 101, 51), (2100, 21, 11)])
def test_the_limits_of_the_provider_are_the_default(side, image_count, expected_count):
    request = build_tool_loop("anthropic", [generate_png(side)] * image_count) | {"model": "claude-haiku-4-5"}
    assert json.dumps(fit(request).request).count("image/png") == expected_count


@pytest.mark.parametrize("setting", [{"max_images": 3}, {"max_request_bytes": 100_000}])
def test_a_request_that_may_not_be_reduced_is_refused(setting):
    request = build_chat("openai-chat", [build_image(index, 30_000) for index in range(5)])
    with pytest.raises(DoesNotFit, match=r'(images|bytes) and .* Set overflow="cut"'):
        fit(request, Budget(overflow="refuse", **setting))
    with pytest.raises(DoesNotFit, match="pinned messages") as error:
        fit(request, Budget(**setting), keep=lambda message: True)
    assert error.value.setting in setting


@pytest.mark.parametrize("api", ["anthropic", "openai-responses", "gemini"])
def test_old_screenshots_go_before_text_and_the_prefix_seldom_changes(api):
    images = list(map(build_image, range(40)))
    budget = Budget(max_input=count(build_tool_loop(api, images[:24]), api=api).upper)
    results = [fit(build_tool_loop(api, images[:length]), budget, api=api) for length in range(24, 41)]
    text = json.dumps(results[-1].request)
    assert all(f"Step {index}." in text for index in range(40))
    assert images[-1] in text
    turns = [result.request[TURN_FIELDS[api]] for result in results]
    assert 1 <= sum(later[: len(earlier)] != earlier for earlier, later in pairwise(turns)) <= 2


def test_a_marker_inherits_the_cache_breakpoint():
    request = build_chat("anthropic", list(map(build_image, range(3))))
    for block in request["messages"][2]["content"]:
        if block["type"] == "image":
            block["cache_control"] = {"type": "ephemeral"}
    blocks = fit(request, Budget(max_images=2)).request["messages"][2]["content"]
    assert {"type": "text", "text": "[image omitted]", "cache_control": {"type": "ephemeral"}} in blocks


def test_a_computer_screenshot_is_replaced_by_a_small_image():
    images = [build_image(index, 30_000) for index in range(4)]
    items = [{"role": "user", "content": "Open the form."}]
    for index, image in enumerate(images):
        output = {"type": "computer_screenshot", "image_url": f"data:image/png;base64,{image}"}
        items.append({"type": "computer_call", "call_id": f"c{index}", "action": {"type": "screenshot"}})
        items.append({"type": "computer_call_output", "call_id": f"c{index}", "output": output})
    fitted = fit({"model": MODELS["openai-responses"], "input": items}, Budget(max_request_bytes=100_000))
    assert list_sent_indexes(fitted, images) == [3]
    assert fitted.request["input"][2]["output"]["type"] == "computer_screenshot"
    assert not fitted.report.notes  # The size of the replacement is readable.
