"""The interface of a client: where it is configured to send requests, and how to redirect them for one run."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

from windowfit.errors import InvalidSetting
from windowfit.launcher.process import find_program

OPENAI_URL = "https://api.openai.com/v1"
ANTHROPIC_URL = "https://api.anthropic.com"
GEMINI_URL = "https://generativelanguage.googleapis.com"

_QUERY_TIMEOUT_SECONDS = 60


class Endpoint(NamedTuple):
    """One base URL in a client's configuration."""

    name: str
    """The variable or setting that holds it."""
    url: str
    default_path: str = ""
    """The path that a standard server has in this base URL, such as `/v1`."""
    untrusted_path: Path | None = None
    """A project file that sets another URL, which the client may or may not use."""


class Launch(NamedTuple):
    command: Sequence[str]
    variables: Mapping[str, str]
    """The additions to the environment."""


class Client(ABC):
    """A program and its arguments. It reads the user's configuration, and never writes it."""

    name: ClassVar[str]
    """The name of the program."""
    compaction_paths: ClassVar[tuple[str, ...]] = ()
    """Patterns for the paths at which the provider compacts the client's history. They cannot be fitted."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = list(command)
        self._options_end = self._command.index("--") if "--" in self._command else len(self._command)

    @abstractmethod
    def find_endpoints(self) -> list[Endpoint]:
        """Return at least one endpoint. Raise `InvalidSetting` if the configuration cannot be redirected."""

    @abstractmethod
    def build_launch(self, proxy_urls: Mapping[str, str]) -> Launch:
        """Return how to start the program with the URL in `proxy_urls` for the name of each endpoint."""

    def _get_option_values(self, *flags: str) -> list[str]:
        """Return the values of the option with `flags`, in the forms `--flag VALUE` and `--flag=VALUE`."""
        arguments = iter(self._command[1 : self._options_end])
        values = []
        for argument in arguments:
            flag, separator, value = argument.partition("=")
            if flag in flags:
                values.append(value if separator else next(arguments, ""))
        return values

    def _append_options(self, *options: str) -> list[str]:
        """Return the command with `options` after the user's own, where they have priority."""
        return [*self._command[: self._options_end], *options, *self._command[self._options_end :]]

    def _query_program(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run the client's program with `arguments`, and capture its output."""
        program = self._command[0] if get_program_name(self._command) == self.name else self.name
        try:
            return subprocess.run(
                [find_program(program), *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_QUERY_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            query = " ".join([self.name, *arguments])
            raise InvalidSetting(
                f"`{query}` did not end within {_QUERY_TIMEOUT_SECONDS} s. Run it to see why."
            ) from None


def get_program_name(command: Sequence[str]) -> str:
    """Return the lowercase name of the program in `command`, without its directory and a Windows suffix."""
    path = Path(command[0].lower())
    return path.stem if path.suffix in (".exe", ".cmd", ".bat") else path.name
