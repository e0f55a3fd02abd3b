from contextlib import ExitStack

import pytest
from calls.sdks import SdkAdapter
from upstream import ScriptedReply, Upstream

from windowfit import Budget
from windowfit.store import Store


@pytest.fixture
def server():
    with Upstream(default=ScriptedReply(input_tokens=10, output_tokens=90)) as server:
        yield server


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "calls.db") as store:
        yield store


@pytest.fixture
def create_adapter(server, store):
    """A factory of adapters to `server` under `quota`. Other keyword arguments are budget settings."""
    with ExitStack() as stack:

        def create_adapter(quota, kind="wrap", options=None, **settings):
            options = {"store": store.url if kind == "proxy" else store, **(options or {})}
            return stack.enter_context(SdkAdapter(server.url, Budget(quotas=[quota], **settings), kind, **options))

        yield create_adapter
