"""`windowfit export`: write the records to a file."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from windowfit import insight
from windowfit.cli.files import JSON_SUFFIXES, STDIO_PATH, is_special_file
from windowfit.cli.store_options import add_filter_options, add_outcome_options, open_existing_store, pop_filter
from windowfit.errors import InvalidSetting


@click.command("export")
@add_filter_options
@add_outcome_options
@click.option("--format", "file_format", metavar="csv|jsonl", help="[default: from the suffix of --out, or else csv]")
@click.option(
    "--out", "-o", "output_path", type=click.Path(dir_okay=False, path_type=Path), help="[default: standard output]"
)
def command(store_url: str | None, file_format: str | None, output_path: Path | None, **options: Any) -> None:
    """Write the records as CSV or JSON Lines."""
    call_filter = pop_filter(options)
    if not file_format:
        file_format = "jsonl" if output_path and output_path.suffix.lower() in JSON_SUFFIXES else "csv"
    with open_existing_store(store_url) as store:
        chunks = insight.export(store, call_filter, file_format, **options)
        if output_path is None or str(output_path) == STDIO_PATH:
            for chunk in chunks:
                click.echo(chunk.encode(), nl=False)
            return
        database_path = store.url.removeprefix("sqlite:///")
        if output_path.exists() and store.database.is_sqlite and output_path.samefile(database_path):
            raise InvalidSetting(f"{output_path} is the store itself. Export to another file.")
        # Excel reads a CSV file as UTF-8 only if it has a byte-order mark.
        _write_chunks(output_path, chunks, encoding="utf-8-sig" if file_format.lower() == "csv" else "utf-8")


def _write_chunks(path: Path, chunks: Iterable[str], encoding: str) -> None:
    """Replace `path` atomically, or write it directly if it is a pipe or a device. Raise InvalidSetting on failure."""
    is_atomic = not is_special_file(path)
    write_path = path.with_name(f".{path.name}.{os.getpid()}") if is_atomic else path
    try:
        with write_path.open("w", encoding=encoding, newline="") as file:
            file.writelines(chunks)
        if is_atomic:
            write_path.replace(path)
    except OSError as error:
        raise InvalidSetting(f"{path} cannot be written ({error.strerror}). Check the path.") from None
    finally:
        if is_atomic:
            write_path.unlink(missing_ok=True)
