"""Options that several commands share. An option overrides the settings file, which overrides the defaults."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import click

from windowfit.cli.overrides import Assignment, load_budget, parse_assignment, parse_integer_or_text

_DEFAULT_CONFIG_PATH = "windowfit.toml"


def decode_argument(argument: str) -> str:
    """Return `argument` decoded as UTF-8. In an ASCII locale, Python passes non-ASCII bytes as surrogate escapes."""
    return os.fsencode(argument).decode(errors="replace")


def _remove_thousands_separators(text: str) -> str:
    return re.sub(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3})+(?![\d,])", lambda match: match[0].replace(",", ""), text)


def create_number_option[F: Callable[..., Any]](
    *declarations: str, metavar: str = "N", **attributes: Any
) -> Callable[[F], F]:
    """Return an option whose value is text with thousands separators removed. `insight` parses and validates it."""
    return click.option(*declarations, type=_remove_thousands_separators, metavar=metavar, **attributes)


def _parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _parse_api(name: str) -> str:
    """Reject an unknown format before any input is read."""
    from windowfit.formats.registry import get_format

    return get_format(name).name


def _create_token_option(flag: str, help_text: str, metavar: str = "N") -> Any:
    return click.option(flag, type=parse_integer_or_text, metavar=metavar, help=help_text)


_BUDGET_OPTIONS: dict[str, Any] = {
    "window": _create_token_option("--window", "The context window.  [default: the model's]"),
    "max_input": _create_token_option("--max-input", "The maximum input tokens."),
    "max_cost": click.option("--max-cost", metavar="AMOUNT", help="The maximum cost of one call."),
    "prices": click.option("--prices", metavar="IN,OUT", help="Prices per million tokens.  [default: the model's]"),
    "output": _create_token_option(
        "--output", "The output reserve, or classify, extract, chat, code, report.", metavar="N|TIER"
    ),
    "margin": _create_token_option("--margin", "Tokens left unused.  [default: 200]"),
    "cut_order": click.option(
        "--cut-order", type=_parse_names, metavar="A,B,...", help="The sections, in the order in which they are cut."
    ),
    "overflow": click.option(
        "--overflow", metavar="cut|refuse|stages", help="The policy for input over the budget.  [default: cut]"
    ),
    "fallback_models": click.option(
        "--fallback-models", type=_parse_names, metavar="A,B,...", help="Models to try if the request does not fit."
    ),
    "cache": click.option("--cache/--no-cache", default=None, help="Keep the prompt prefix stable between turns."),
    "expand": click.option("--expand/--no-expand", default=None, help="Give the model a tool to read what was cut."),
    "tokenizer": click.option(
        "--tokenizer", metavar="NAME", help="An OpenAI vocabulary, or a Hugging Face name or directory."
    ),
    "embedding_model": click.option(
        "--embedding-model", metavar="NAME", help="A Model2Vec name or directory, to rank by meaning too."
    ),
    "late_instructions": click.option(
        "--late-instructions", metavar="keep|history", help="Whether later system messages may be cut."
    ),
    "inline_documents": click.option(
        "--inline-documents",
        type=_parse_names,
        metavar="TAG,...",
        help="Tags in the prompt that hold documents, or attachments.",
    ),
    "keep_tools": click.option(
        "--keep-tools", type=_parse_names, metavar="A,B*,...", help="Tools whose definitions are never cut."
    ),
    "keep_results": click.option(
        "--keep-results", type=_parse_names, metavar="A,B*,...", help="Tools whose results are never cut."
    ),
}
_set_option = click.option(
    "--set",
    "assignment_texts",
    multiple=True,
    metavar="NAME=VALUE",
    help="Any setting, as in sections.documents.max=2600. Repeatable.",
)
_config_option = click.option(
    "--config",
    metavar="FILE",
    envvar="WINDOWFIT_CONFIG",
    help=f"The settings file.  [default: $WINDOWFIT_CONFIG, or ./{_DEFAULT_CONFIG_PATH}]",
)

api_option = click.option(
    "--api",
    type=_parse_api,
    metavar="NAME",
    help="openai-chat, openai-responses, anthropic, gemini, ollama or bedrock-converse.  [default: detected]",
)
model_option = click.option("--model", metavar="NAME", help="The model.  [default: the request's]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def add_options[F: Callable[..., Any]](command: F, *options: Callable[[Any], Any]) -> F:
    """Decorate `command` with `options`, which `--help` lists in the given order."""
    for option in reversed(options):
        command = option(command)
    return command


def add_budget_options[F: Callable[..., Any]](*field_names: str) -> Callable[[F], F]:
    """Return a decorator that adds `--config`, `--set` and an option for each of `field_names` (by default, all).

    The command receives one `budget` argument instead of the values of these options.
    """
    field_names = field_names or tuple(_BUDGET_OPTIONS)

    def decorate_command(command: F) -> F:
        @functools.wraps(command)
        def run_with_budget(*args: Any, config: str | None, assignment_texts: tuple[str, ...], **kwargs: Any) -> Any:
            assignments = list(map(parse_assignment, assignment_texts))
            for name in field_names:
                value = kwargs.pop(name)
                if value is not None:
                    assignments.append(Assignment((name,), value))
            return command(*args, budget=load_budget(resolve_config_path(config), assignments), **kwargs)

        options = [_BUDGET_OPTIONS[name] for name in field_names]
        return cast(F, add_options(run_with_budget, *options, _set_option, _config_option))

    return decorate_command


def resolve_config_path(config_path: str | None) -> str | None:
    """Return `config_path`, the value of `--config`, or else the default settings file if it exists."""
    if config_path:
        return config_path
    return _DEFAULT_CONFIG_PATH if Path(_DEFAULT_CONFIG_PATH).is_file() else None


def omit_unset_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `options` that are not None, so that the callee's defaults apply to the rest."""
    return {name: value for name, value in options.items() if value is not None}
