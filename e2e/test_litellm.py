"""The callback inside a real LiteLLM proxy, in front of a scripted server."""

import json

import anthropic
import openai
import pytest
from conversations import generate_prose
from proxies import build_long_chat
from upstream import Upstream

from windowfit import count

MAX_INPUT = 1500
API_KEY = "sk-made-up-for-the-test"
CALLBACK_MODULE = f"""
from windowfit import Budget
from windowfit.integrations.litellm import FitCallback

limit = dict(max_input={MAX_INPUT})
callback = FitCallback(Budget(models={{"openai/gpt-4o": limit, "*claude*": limit}}))
"""


@pytest.fixture(scope="module")
def server():
    with Upstream() as server:
        yield server


@pytest.fixture(scope="module")
def litellm_url(server, run_litellm, tmp_path_factory):
    def build_deployment(alias, model, **model_info):
        api_base = server.url if model.startswith("anthropic/") else f"{server.url}/v1"
        parameters = {"model": model, "api_base": api_base, "api_key": "made-up"}
        return {"model_name": alias, "litellm_params": parameters, "model_info": model_info}

    config = {
        "model_list": [
            build_deployment("fast", "openai/gpt-4o"),
            build_deployment("careful", "anthropic/claude-sonnet-4-5"),
            build_deployment("local", "openai/in-house", max_input_tokens=2000),
            build_deployment("large", "openai/gpt-4.1"),
        ],
        "litellm_settings": {"callbacks": ["fitting.callback"], "context_window_fallbacks": [{"local": ["large"]}]},
        "general_settings": {"master_key": API_KEY},
    }
    directory = tmp_path_factory.mktemp("litellm")
    (directory / "config.yaml").write_text(json.dumps(config))
    (directory / "fitting.py").write_text(CALLBACK_MODULE)
    with run_litellm(directory / "config.yaml") as url:
        yield url


@pytest.fixture
def client(litellm_url, server):
    server.calls.clear()
    with openai.OpenAI(base_url=f"{litellm_url}/v1", api_key=API_KEY, max_retries=0) as client:
        yield client


def assert_one_fitted_request(server, expected_api, max_input=MAX_INPUT):
    [request] = server.calls
    assert request.api == expected_api
    assert max_input / 4 < count(request.json, api=request.api).tokens <= max_input
    assert b"Which bed needs water?" in request.body


@pytest.mark.parametrize(("alias", "expected_api"), [("fast", "openai-chat"), ("careful", "anthropic")])
def test_a_chat_stream_is_fitted_to_the_deployment_behind_its_alias(client, server, alias, expected_api):
    chunks = client.chat.completions.create(model=alias, messages=build_long_chat(), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == "OK."
    assert_one_fitted_request(server, expected_api)


def test_a_responses_request_is_fitted(client, server):
    assert client.responses.create(model="fast", input=build_long_chat()).output_text == "OK."
    assert_one_fitted_request(server, "openai-responses")


def test_a_messages_request_is_fitted(client, server, litellm_url):
    with anthropic.Anthropic(base_url=litellm_url, api_key=API_KEY, max_retries=0) as anthropic_client:
        anthropic_client.messages.create(model="careful", messages=build_long_chat(), max_tokens=100)
    assert_one_fitted_request(server, "anthropic")


def test_model_info_gives_the_window_of_an_unknown_model(client, server):
    client.chat.completions.create(model="local", messages=build_long_chat(), max_tokens=100)
    assert_one_fitted_request(server, "openai-chat", max_input=1900)


def test_a_request_that_cannot_fit_goes_to_the_fallback_or_is_refused(client, server):
    messages = [{"role": "user", "content": generate_prose(3000)}]
    with pytest.raises(openai.BadRequestError, match="max_input"):
        client.chat.completions.create(model="fast", messages=messages)
    client.chat.completions.create(model="local", messages=messages)
    assert [request.json["model"] for request in server.calls] == ["gpt-4.1"]
