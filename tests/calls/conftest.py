from contextlib import ExitStack

import pytest
from calls.sdks import SdkAdapter

from windowfit import Budget


@pytest.fixture
def create_adapter(server, tmp_path):
    """A factory of adapters to `server`. Its keyword arguments are budget settings, and `options` go to `wrap`."""
    with ExitStack() as stack:

        def create_adapter(kind="wrap", options=None, **settings):
            if kind == "proxy":
                options = {"store": str(tmp_path / "calls.db")}
            return stack.enter_context(SdkAdapter(server.url, Budget(**settings), kind, **(options or {})))

        yield create_adapter
