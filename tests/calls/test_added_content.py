"""What `call` adds to a request is sent, or the call fails."""

import httpx
import numpy as np
import pytest

from windowfit import Budget, InvalidInput, call, lore, wrap


def send_messages(server, messages):
    client = wrap(server.register_client(httpx.Client()), Budget(discover=False))
    return client.post(f"{server.url}/v1/chat/completions", json={"model": "gpt-4o", "messages": messages})


def test_options_can_be_arrays(server):
    arrays = {"documents": ["Refunds take six days.", "Parcels ship on Mondays."], "facts": ["Plan: Pro", "Seats: 9"]}
    with call(keep=np.array([0, -1]), **{name: np.array(texts) for name, texts in arrays.items()}):
        send_messages(server, [{"role": "user", "content": "Hello"}])
    assert all(text.encode() in server.calls[-1].body for texts in arrays.values() for text in texts)


def test_unparsable_request_is_not_forwarded_without_its_lore(server):
    book = lore.Book([lore.Entry(content="The gate shuts at dusk.", constant=True)])
    with call(lore=lore.Lore([book])), pytest.raises(InvalidInput, match="messages"):
        send_messages(server, "Hello")
    assert not server.calls
