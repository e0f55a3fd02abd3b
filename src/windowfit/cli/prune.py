"""`windowfit prune`: delete old records and conversation state."""

from datetime import UTC, datetime

import click

from windowfit.cli.formatting import print_insight_json
from windowfit.cli.options import json_option
from windowfit.cli.store_options import open_existing_store, store_option
from windowfit.cli.terminal import print_text
from windowfit.errors import InvalidSetting


@click.command("prune")
@click.option(
    "--before", required=True, metavar="WHEN", help="An age, such as 90d, or a time (UTC), such as 2027-01-31."
)
@click.option("--dry-run", "is_dry_run", is_flag=True, help="Only count what would be deleted.")
@store_option
@json_option
def command(before: str, is_dry_run: bool, store_url: str | None, as_json: bool) -> None:
    """Delete old records, their scores, and old conversation state."""
    with open_existing_store(store_url) as store:
        from windowfit.store.filters import parse_time

        cutoff = parse_time("--before", before)
        if cutoff > datetime.now(UTC):
            raise InvalidSetting(f"--before {before} is in the future. To delete everything, pass 0d.")
        counts = store.prune(cutoff, dry_run=is_dry_run)
    if as_json:
        print_insight_json(counts)
        return
    verb = "Would delete" if is_dry_run else "Deleted"
    print_text(
        f"{verb} {counts['calls']:,} calls, {counts['scores']:,} scores and {counts['state']:,} conversation states "
        f"from before {cutoff:%F %T} UTC."
    )
