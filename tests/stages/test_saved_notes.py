import httpx
from conversations import generate_prose
from readers import reply_with_notes
from upstream import Upstream

from windowfit import Budget, wrap

REQUEST = {"model": "local", "messages": [{"role": "user", "content": f"{generate_prose(6000)} What is it about?"}]}


def count_requests(server, path):
    previous_count = len(server.calls)
    with httpx.Client() as client:
        budget = Budget(window=3000, overflow="stages", discover=False)
        wrap(client, budget).post(server.url + path, json=REQUEST).raise_for_status()
    return len(server.calls) - previous_count


def test_notes_are_reused_only_for_the_same_origin_and_path():
    with Upstream(default=reply_with_notes) as first, Upstream(default=reply_with_notes) as second:
        request_count = count_requests(first, "/v1/chat/completions")
        assert count_requests(first, "/v1/chat/completions") == 1 < request_count
        assert count_requests(second, "/v1/chat/completions") == request_count
        assert count_requests(first, "/other/v1/chat/completions") == request_count
