"""Gemini CLI, with an API key or Vertex AI. The environment outranks its `.env` files."""

import os
from collections.abc import Mapping
from pathlib import Path

import json5

from windowfit.errors import InvalidSetting
from windowfit.launcher.clients.base import GEMINI_URL, Client, Endpoint, Launch
from windowfit.launcher.clients.config_files import get_text, list_project_directories, read_config, read_dotenv

_API_KEY_AUTH = "gemini-api-key"
_VERTEX_AUTH = "vertex-ai"
_CODE_ASSIST_AUTH_TYPES = ("oauth-personal", "compute-default-credentials")


class GeminiCli(Client):
    name = "gemini"

    _variables: Mapping[str, str] = {}

    def find_endpoints(self) -> list[Endpoint]:
        home = Path(os.environ.get("GEMINI_CLI_HOME") or Path.home())
        dotenv_path = _find_dotenv(home)
        dotenv_variables = read_dotenv(dotenv_path) if dotenv_path else {}
        variables = dotenv_variables | {name: value for name, value in os.environ.items() if value}

        auth_type = _find_auth_type(home, variables)
        if auth_type in _CODE_ASSIST_AUTH_TYPES:
            raise InvalidSetting(
                "With a Google login, Gemini CLI uses the Code Assist API, which windowfit cannot fit. "
                "Select an API key with /auth, and set GEMINI_API_KEY."
            )
        if auth_type is None and "GEMINI_API_KEY" in variables:
            # Otherwise it infers the type `gateway` from the base URL, and then rejects that type.
            self._variables = {"GEMINI_CLI_AUTH_OVERRIDE": _API_KEY_AUTH}

        name = "GOOGLE_VERTEX_BASE_URL" if auth_type == _VERTEX_AUTH else "GOOGLE_GEMINI_BASE_URL"
        if name not in variables and auth_type == _VERTEX_AUTH:
            raise InvalidSetting(f"Set {name} to your region's endpoint, such as https://aiplatform.googleapis.com.")
        is_from_project = (
            name in dotenv_variables and not os.environ.get(name) and dotenv_path not in _list_dotenvs(home)
        )
        return [
            Endpoint(name, variables.get(name, GEMINI_URL), untrusted_path=dotenv_path if is_from_project else None)
        ]

    def build_launch(self, proxy_urls: Mapping[str, str]) -> Launch:
        return Launch(self._command, {**self._variables, **proxy_urls})


def _list_dotenvs(directory: Path) -> list[Path]:
    return [directory / ".gemini" / ".env", directory / ".env"]


def _find_dotenv(home: Path) -> Path | None:
    """Return the one `.env` file that Gemini CLI loads."""
    paths = (path for directory in (*list_project_directories(), home) for path in _list_dotenvs(directory))
    return next((path for path in paths if path.is_file()), None)


def _find_auth_type(home: Path, variables: Mapping[str, str]) -> str | None:
    for directory in (Path.cwd(), home):
        settings = read_config(directory / ".gemini" / "settings.json", json5.loads)
        if auth_type := get_text(settings, "security", "auth", "selectedType"):
            return auth_type
    if variables.get("GOOGLE_GENAI_USE_GCA") == "true":
        return "oauth-personal"
    return _VERTEX_AUTH if variables.get("GOOGLE_GENAI_USE_VERTEXAI") == "true" else None
