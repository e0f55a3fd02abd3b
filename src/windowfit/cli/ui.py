"""`windowfit ui`: serve the dashboard."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from windowfit.cli.options import add_budget_options
from windowfit.cli.store_options import load_alert_rules, store_option
from windowfit.cli.terminal import print_text
from windowfit.errors import InvalidSetting, require_extra

if TYPE_CHECKING:
    from windowfit.budget import Budget

_SHUTDOWN_TIMEOUT_SECONDS = 2


@click.command("ui")
@store_option
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8788, show_default=True, help="The port; 0 selects a free one."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="A non-loopback address requires a token.")
@click.option(
    "--curves",
    "curves_directory",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The directory of saved curves.  [default: .windowfit/curves]",
)
@add_budget_options("window", "max_input", "prices", "tokenizer")
def command(store_url: str | None, port: int, host: str, curves_directory: Path | None, budget: Budget) -> None:
    """Serve the dashboard: costs, calls, a playground, lorebooks and curves.

    The budget settings are the Playground's initial values.
    """
    import socket

    with require_extra("serve", "The dashboard"):
        from aiohttp import web

    from windowfit.dashboard import build_server_url, create_app, resolve_token
    from windowfit.store import Store

    rules = load_alert_rules(click.get_current_context().params["config"])
    token = resolve_token(host)
    with Store(store_url) as store:
        app = create_app(store, host=host, token=token, budget=budget, rules=rules, curves=curves_directory)
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise InvalidSetting(f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port.") from None
        with listener:
            store.ping()
            _, bound_port, *_ = listener.getsockname()
            print_text(f"The dashboard of {store.url} is at {build_server_url(host, bound_port, token)}")
            web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS)
