"""`windowfit score`: attach a quality score to a recorded call."""

import click

from windowfit import insight
from windowfit.cli.options import decode_argument
from windowfit.cli.store_options import open_existing_store, store_option
from windowfit.errors import InvalidInput


# Without `ignore_unknown_options`, click would parse a negative VALUE as an option.
@click.command("score", context_settings={"ignore_unknown_options": True})
@click.argument("call_id", metavar="ID")
@click.argument("value", type=float)
@click.option("--name", default="quality", type=decode_argument, metavar="NAME", show_default=True, help="The metric.")
@store_option
def command(call_id: str, value: float, name: str, store_url: str | None) -> None:
    """Attach a quality score to a call. Higher is better."""
    with open_existing_store(store_url) as store:
        call = insight.call(store, call_id)
        if call is None:
            raise InvalidInput(f"{store.url} has no call {call_id!r}. A call is written within a second of its end.")
        store.score(call["id"], value, name)
