from contextlib import ExitStack

import pytest
from proxies import run_proxy_thread

from windowfit import Budget
from windowfit.proxy import ProxySettings


@pytest.fixture
def start_proxy(server, tmp_path):
    """A function that starts a proxy for `server`, from the text of a settings file and command-line options."""
    with ExitStack() as stack:

        def start_proxy(config="max_input = 1500", **options):
            path = tmp_path / "windowfit.toml"
            path.write_text(config)
            options = {"upstream": server.url, "port": 0, "store": str(tmp_path / "calls.db"), **options}
            return stack.enter_context(run_proxy_thread(ProxySettings.load(path, Budget.load(path), **options)))

        yield start_proxy


@pytest.fixture
def proxy(start_proxy):
    return start_proxy()
