"""`windowfit lore`: show the lore that a conversation activates, and check lorebooks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import click

from windowfit import lore
from windowfit.cli.errors import EXIT_CHECK_FAILED
from windowfit.cli.files import get_display_name, read_json, read_json_list, write_json
from windowfit.cli.options import add_options, decode_argument, json_option, omit_unset_options
from windowfit.cli.terminal import print_json, print_text
from windowfit.counting import get_token_counter
from windowfit.errors import InvalidInput
from windowfit.formats import DEFAULT_FORMAT
from windowfit.lore.activation import MODE_ADVICE
from windowfit.lore.fields import escape_for_display

_COMMON_OPTIONS = (
    click.argument("book_paths", nargs=-1, required=True, metavar="BOOK..."),
    click.option("--model", default="gpt-4o", show_default=True, help="The model whose tokens are counted."),
    click.option("--user", type=decode_argument, metavar="NAME", help="The value of {{user}}."),
    click.option("--char", type=decode_argument, metavar="NAME", help="The value of {{char}}."),
    click.option(
        "--chat-budget",
        type=click.IntRange(min=0),
        help="The token limit over all books; 0 is no limit.  [default: 8192]",
    ),
    click.option("--location", multiple=True, metavar="ID", help="An entry of the current location. Repeatable."),
    json_option,
)


class _DefaultCommandGroup(click.Group):
    """Runs `show` if the first argument is not a subcommand."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*self.commands, *ctx.help_option_names):
            args = ["show", *args]
        return super().parse_args(ctx, args)


def _add_common_options[F: Callable[..., Any]](subcommand: F) -> F:
    return add_options(subcommand, *_COMMON_OPTIONS)


@click.group("lore", cls=_DefaultCommandGroup)
def command() -> None:
    """Show the lore that a conversation activates, or check lorebooks.

    `windowfit lore BOOK ...` is short for `windowfit lore show BOOK ...`.
    """


@command.command("show")
@_add_common_options
@click.option("--chat", "chat_path", metavar="FILE", help="A JSON list of messages, or a request body; - reads stdin.")
@click.option(
    "--say",
    "user_texts",
    multiple=True,
    type=decode_argument,
    metavar="TEXT",
    help="Append a user message. Repeatable.",
)
@click.option("--location-budget", type=click.IntRange(min=0), help="The location's token limit.  [default: 2048]")
@click.option(
    "--retrieval",
    "uses_retrieval",
    is_flag=True,
    help="Rank the entries against the conversation, instead of matching keys.",
)
@click.option("--seed", type=int, help="The random seed.")
@click.option("--state", "state_path", metavar="FILE", help="The state that the last reply saved.")
@click.option(
    "--save-state", "output_state_path", metavar="FILE", help="Write the new state here. Without it, this is a preview."
)
@click.option("--text", "includes_text", is_flag=True, help="Also print the text of each active entry.")
def show_activation(
    book_paths: tuple[str, ...],
    model: str,
    as_json: bool,
    chat_path: str | None,
    user_texts: tuple[str, ...],
    uses_retrieval: bool,
    state_path: str | None,
    output_state_path: str | None,
    includes_text: bool,
    **settings: Any,
) -> None:
    """Show which entries are included, which were skipped, and why."""
    messages = _read_messages(chat_path) if chat_path else []
    messages += [{"role": "user", "content": text} for text in user_texts]
    settings["state"] = lore.State.from_dict(read_json(state_path)) if state_path else None
    settings["mode"] = lore.Retrieval() if uses_retrieval else None
    activation = _load_lore(book_paths, settings).activate(messages, _get_count_function(model))
    if output_state_path:
        write_json(output_state_path, activation.state.to_dict())
    if as_json:
        print_json(activation.to_dict())
        return
    print_text(str(activation).replace(MODE_ADVICE, "Try --retrieval, which ranks them against the conversation."))
    if includes_text:
        for entry in activation.included:
            print_text(f"\n[{escape_for_display(entry.id)}]\n{entry.text}")


@command.command("check")
@_add_common_options
def check_books(book_paths: tuple[str, ...], model: str, as_json: bool, **settings: Any) -> None:
    """Find entries that can never fit or never activate, and invalid patterns.

    Exits with 1 if there are any.
    """
    lore_config = _load_lore(book_paths, settings)
    problems = lore.check(lore_config, _get_count_function(model))
    entry_count = sum(len(book.entries) for book in lore_config.books)
    error_count = sum(problem.kind != "ignored" for problem in problems)
    if as_json:
        print_json({"entries": entry_count, "problems": list(map(asdict, problems))})
    else:
        print_text("\n".join([*map(str, problems), f"Entries: {entry_count:,}. Problems: {error_count:,}."]))
    if error_count:
        raise click.exceptions.Exit(EXIT_CHECK_FAILED)


def _load_lore(book_paths: Sequence[str], settings: Mapping[str, Any]) -> lore.Lore:
    return lore.Lore([lore.load(path) for path in book_paths], **omit_unset_options(settings))


def _get_count_function(model: str) -> Callable[[str], int]:
    return get_token_counter(model, DEFAULT_FORMAT.name).count_upper_bound


def _read_messages(path: str) -> list[Any]:
    """Return the messages in `path`, which contains a request, a JSON array of messages, or JSON Lines."""
    messages: Any = read_json_list(path)
    if len(messages) == 1 and isinstance(messages[0], dict) and "role" not in messages[0]:
        messages = messages[0].get("messages")
    if not isinstance(messages, list):
        raise InvalidInput(f"{get_display_name(path)} must contain a list of messages, or a request with `messages`.")
    return messages
