"""The programs whose configuration windowfit knows."""

from collections.abc import Sequence

from windowfit import validation
from windowfit.launcher.clients.aider import Aider
from windowfit.launcher.clients.base import Client, get_program_name
from windowfit.launcher.clients.claude_code import ClaudeCode
from windowfit.launcher.clients.codex import Codex
from windowfit.launcher.clients.gemini import GeminiCli
from windowfit.launcher.clients.generic import GenericClient
from windowfit.launcher.clients.opencode import Opencode
from windowfit.launcher.process import find_program

_CLIENT_CLASSES: dict[str, type[Client]] = {
    client_class.name: client_class for client_class in (Codex, ClaudeCode, Opencode, GeminiCli, Aider, GenericClient)
}


def create_client(command: Sequence[str], name: str | None = None) -> Client:
    """Return the client `name` for `command`, by default the one that is named like its program.

    Raise `ProgramNotStarted` if the program does not exist.
    """
    find_program(command[0])
    if name:
        return _CLIENT_CLASSES[validation.validate_choice("--client", name, _CLIENT_CLASSES)](command)
    return _CLIENT_CLASSES.get(get_program_name(command), GenericClient)(command)
