"""Retries after a provider rejects the image count or the byte size of a request."""

import json

import openai
import pytest
from conversations import generate_png
from proxies import build_long_chat
from upstream import RawResponse

CHAT = "openai-chat"


def build_screenshot_chat(image_count):
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{generate_png(2000)}"}}
    messages = [{"role": "user", "content": "Check each screen."}]
    for index in range(image_count):
        messages += [{"role": "assistant", "content": f"Screen {index}:"}, {"role": "user", "content": [image]}]
    return messages


def count_images(received):
    return json.dumps(received.json).count("image/png")


@pytest.mark.parametrize(
    ("message", "expected_count"),
    [
        ("Too much media: 0 document pages + 12 images > 10", 7),
        ("request contains 12 images, exceeding the maximum of 10 allowed per request", 7),
        ("At most 1 image(s) may be provided in one request.", 1),
        ("Image count 12 exceeds limit 4 per request.", 4),
        ("Too many images.", 6),
    ],
)
def test_an_image_count_error_is_retried_and_its_limit_is_kept(server, create_adapter, message, expected_count):
    server.script.append(RawResponse(400, {"error": {"message": message}}))
    adapter = create_adapter()
    for _ in range(2):
        assert adapter.send_request(CHAT, build_screenshot_chat(12)).text == "OK."
    assert list(map(count_images, server.calls)) == [12, expected_count, expected_count]
    assert [record.retries for record in adapter.records] == [1, 0]


@pytest.mark.parametrize("messages", [build_screenshot_chat(12), build_long_chat()], ids=["images", "text"])
@pytest.mark.parametrize(
    ("status", "message"), [(413, "Content Too Large"), (400, "Request payload size exceeds the limit: 9000 bytes.")]
)
def test_a_size_error_is_retried_with_fewer_bytes(server, create_adapter, messages, status, message):
    server.script.append(RawResponse(status, {"error": {"message": message}}))
    assert create_adapter().send_request(CHAT, messages).text == "OK."
    first, second = server.calls
    assert len(second.body) < 0.8 * len(first.body)
    assert second.json["messages"][-1]["content"][-1:] == messages[-1]["content"][-1:]


@pytest.mark.parametrize(("image_count", "settings"), [(12, {"overflow": "refuse"}), (1, {})])
def test_the_client_gets_the_error_if_no_image_may_be_replaced(server, create_adapter, image_count, settings):
    server.default = RawResponse(413, {"error": {"message": "Content Too Large"}})
    with pytest.raises(openai.APIStatusError, match="Too Large"):
        create_adapter(**settings).send_request(CHAT, build_screenshot_chat(image_count))
    assert len(server.calls) == 1
