"""Parses the value of `--budgets`."""

import re

import click


def parse_budgets(text: str) -> list[int]:
    sizes = re.split(r"[\s,;]+", text.strip(" ,;").lower())
    # In 1,000,2,000 a comma is ambiguous. A leading zero reveals a thousands separator.
    if not all(re.fullmatch(r"0|[1-9]\d{0,9}k?", size) for size in sizes):
        raise click.BadParameter(
            "expected token counts with no thousands separator, such as 1000,2000,4000 or 1k,2k,4k."
        )
    return [int(size.replace("k", "000")) for size in sizes]
