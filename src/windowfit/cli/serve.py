"""`windowfit serve`: run the proxy."""

from typing import TYPE_CHECKING, Any

import click

from windowfit.cli.options import add_budget_options, resolve_config_path
from windowfit.cli.store_options import store_option
from windowfit.cli.terminal import print_text

if TYPE_CHECKING:
    from windowfit.budget import Budget


@click.command("serve")
@click.option("--upstream", metavar="ORIGIN", help="The server to forward to, such as https://api.openai.com.")
@click.option("--port", type=int, metavar="N", help="The port; 0 selects a free one.  [default: 8787]")
@click.option("--host", metavar="ADDRESS", help="The address to listen on.  [default: 127.0.0.1]")
@click.option("--workers", type=int, metavar="N", help="The processes that share the port.  [default: 1]")
@click.option("--mode", metavar="MODE", help="enforce, or shadow, which only records the cuts.  [default: enforce]")
@store_option
@click.option("--dashboard/--no-dashboard", default=None, help="Also serve the dashboard, at /_windowfit/.")
@add_budget_options()
def command(budget: Budget, store_url: str | None, **overrides: Any) -> None:
    """Run a proxy that fits each request before forwarding it.

    Use its address as the base URL of any OpenAI, Anthropic or Gemini client. Clients send their own keys. Lorebooks,
    the summariser and tenants are set under [serve] in the settings file.
    """
    import logging

    from windowfit.proxy import ProxySettings, serve

    config_path = resolve_config_path(click.get_current_context().params["config"])
    settings = ProxySettings.load(config_path, budget, store=store_url, **overrides)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    serve(settings, print_text)
