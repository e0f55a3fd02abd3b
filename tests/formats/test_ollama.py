"""What is particular to Ollama's `/api/chat`. The tests that take `APIS` cover the rest, and e2e/ has a real server."""

import json

import ollama
import pytest
from conversations import generate_png
from proxies import build_long_chat, run_proxy_thread
from upstream import RawResponse, ScriptedReply, Upstream

from windowfit import Budget, call, count, fit, wrap
from windowfit.proxy import ProxySettings

MODEL = "llama3.2"
TRAINING_WINDOW = 4096
DEFAULT_WINDOW = 2048


@pytest.fixture
def server():
    """A server that, like Ollama, reports the window with which the model was last loaded."""
    running_models = []

    def load_model(request):
        window = min(request.json.get("options", {}).get("num_ctx", DEFAULT_WINDOW), TRAINING_WINDOW)
        running_models[:] = [{"name": f"{MODEL}:latest", "context_length": window}]
        return {"done": True}

    with Upstream(routes={"/api/generate": load_model, "/api/ps": lambda _: {"models": running_models}}) as server:
        yield server


def create_client(server, budget=None, **options):
    return wrap(server.register_client(ollama.Client(server.url)), budget, **options)


@pytest.mark.parametrize(("window_setting", "expected_window"), [(None, 2000), (1500, 1500), (8000, 2000)])
def test_num_ctx_limits_the_window(window_setting, expected_window):
    request = {"model": MODEL, "messages": build_long_chat(), "options": {"num_ctx": 2000, "num_predict": 300}}
    fitted = fit(request, Budget(window=window_setting))
    assert (fitted.report.window, fitted.report.output_reserve) == (expected_window, 300)
    assert count(fitted.request).upper <= expected_window - 300
    assert fitted.request["options"] == request["options"]


@pytest.mark.parametrize("num_predict", [-2, -1, 0])
def test_a_num_predict_below_one_is_replaced_by_the_output_setting(num_predict):
    request = {"model": MODEL, "messages": build_long_chat(0), "options": {"num_predict": num_predict, "seed": 1}}
    assert fit(request, Budget(window=4000, output=64)).request["options"] == {"num_predict": 64, "seed": 1}


def test_sdk_objects_are_counted_like_their_json():
    message = {"role": "user", "content": "What is this?", "images": [generate_png(512)]}
    sdk_message = ollama.Message(**message | {"images": [ollama.Image(value=generate_png(512))]})
    size = count({"model": MODEL, "messages": [sdk_message], "options": ollama.Options(num_ctx=4096)})
    assert size == count({"model": MODEL, "messages": [message]}, api="ollama")
    assert size.tokens > count({"model": MODEL, "messages": [message | {"images": []}]}, api="ollama").tokens + 100


def test_each_num_ctx_has_its_own_discovered_window(server):
    client = create_client(server)
    windows = []
    for num_ctx in (3000, None, 100_000, 3000):
        with call() as scope:
            client.chat(MODEL, build_long_chat(), options={"num_ctx": num_ctx} if num_ctx else None)
        windows.append(scope.report.window)
    assert windows == [3000, DEFAULT_WINDOW, TRAINING_WINDOW, 3000]


def test_a_summary_request_keeps_the_options_that_would_reload_the_model(server):
    options = {"num_ctx": 3000, "num_gpu": 0, "stop": ["."]}
    list(create_client(server, summarize=MODEL).chat(MODEL, build_long_chat(), options=options, stream=True))
    summary_request = server.calls[0].json
    assert summary_request["stream"] is False
    assert summary_request["options"].keys() == {"num_ctx", "num_gpu", "num_predict"}
    assert server.calls[-1].json["stream"] is True


def test_a_request_that_unloads_the_model_is_forwarded_without_loading_it(server):
    create_client(server, Budget(max_input=50, max_cost=1)).chat(MODEL, keep_alive=0)
    assert [request.json["keep_alive"] for request in server.calls] == [0]
    assert server.other_requests == []


def test_an_error_inside_a_stream_reaches_the_client(server):
    lines = ['{"message":{"role":"assistant","content":"Half"},"done":false}\n{"err', 'or":"the runner stopped"}\n']
    server.script.append(RawResponse(200, lines, {"Content-Type": "application/x-ndjson"}))
    stream = create_client(server).chat(MODEL, build_long_chat(0), stream=True)
    assert next(stream).message.content == "Half"
    with pytest.raises(ollama.ResponseError, match="the runner stopped"):
        next(stream)


def test_the_proxy_streams_by_default_and_reports_errors_as_ollama_does(server, tmp_path):
    budget = Budget(on_length="raise")
    settings = ProxySettings(upstream=server.url, budget=budget, port=0, store=str(tmp_path / "calls.db"))
    server.script.extend(["Water the beans.", ScriptedReply("Water the", stop="length")])
    with run_proxy_thread(settings) as proxy, ollama.Client(proxy.url) as client:
        response = proxy.send({"model": MODEL, "messages": build_long_chat()}, "/api/chat")
        events = [json.loads(line) for line in response.body.splitlines()]
        assert "".join(event["message"]["content"] for event in events) == "Water the beans."
        [record] = proxy.wait_for_records()
        assert (record["api"], record["output_tokens"]) == ("ollama", events[-1]["eval_count"])
        with pytest.raises(ollama.ResponseError, match="on_length"):
            list(client.chat(MODEL, build_long_chat(0), stream=True))
        with pytest.raises(ollama.ResponseError) as caught:
            client.chat(MODEL, [{"role": "user", "content": "beans " * 5000}])
    assert caught.value.status_code == 400
    assert isinstance(caught.value.error, str)
