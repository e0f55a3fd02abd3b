"""Aider. Its `.env` files outrank the environment, and `--set-env` outranks both. LiteLLM reads the variables."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import yaml

from windowfit.errors import InvalidSetting
from windowfit.launcher.clients.base import ANTHROPIC_URL, GEMINI_URL, OPENAI_URL, Client, Endpoint, Launch
from windowfit.launcher.clients.config_files import find_repository_root, get_text, read_config, read_dotenv

_OPENAI_VARIABLE = "OPENAI_API_BASE"
_DEFAULT_ENDPOINTS = (
    Endpoint(_OPENAI_VARIABLE, OPENAI_URL, "/v1"),
    Endpoint("ANTHROPIC_API_BASE", ANTHROPIC_URL),
    Endpoint("GEMINI_API_BASE", f"{GEMINI_URL}/v1beta", "/v1beta"),
    Endpoint("OPENROUTER_API_BASE", "https://openrouter.ai/api/v1", "/v1"),
)
_ALIASES = {_OPENAI_VARIABLE: "OPENAI_BASE_URL", "ANTHROPIC_API_BASE": "ANTHROPIC_BASE_URL"}


class Aider(Client):
    name = "aider"

    def find_endpoints(self) -> list[Endpoint]:
        variables = self._resolve_variables()
        endpoints = []
        for endpoint in _DEFAULT_ENDPOINTS:
            alias = _ALIASES.get(endpoint.name, endpoint.name)
            urls = {name: url for name in (endpoint.name, alias) if (url := variables.get(name))}
            urls.setdefault(endpoint.name, urls.get(alias, endpoint.url))
            endpoints += [endpoint._replace(name=name, url=url) for name, url in urls.items()]
        return endpoints

    def build_launch(self, proxy_urls: Mapping[str, str]) -> Launch:
        # A `--set-env` argument replaces the list in a configuration file, so that list goes in the environment.
        assignments = [] if self._get_option_values("--set-env") else self._list_assignments()
        variables = dict(_parse_assignment(text) for text in assignments)
        options = [f"--set-env={name}={url}" for name, url in proxy_urls.items()]
        command = self._append_options(*options, f"--openai-api-base={proxy_urls[_OPENAI_VARIABLE]}")
        return Launch(command, variables)

    def _resolve_variables(self) -> dict[str, str]:
        """Return the environment as Aider has it after reading its files and arguments."""
        dotenv_paths = [directory / ".env" for directory in _list_config_directories()]
        variables = dict(os.environ)
        for path in (*dotenv_paths, *map(Path, self._get_option_values("--env-file"))):
            variables |= read_dotenv(path)
        variables |= dict(map(_parse_assignment, self._get_option_values("--set-env") or self._list_assignments()))
        openai_urls = [
            get_text(self._settings, "openai-api-base"),
            variables.get("AIDER_OPENAI_API_BASE"),
            *self._get_option_values("--openai-api-base"),
        ]
        for url in filter(None, openai_urls):
            variables[_OPENAI_VARIABLE] = url
        return variables

    @cached_property
    def _settings(self) -> dict[str, object]:
        default_paths = [directory / ".aider.conf.yml" for directory in _list_config_directories()]
        settings: dict[str, object] = {}
        for path in [*map(Path, self._get_option_values("-c", "--config"))] or default_paths:
            settings |= read_config(path, yaml.safe_load)
        return settings

    def _list_assignments(self) -> list[str]:
        """Return the `set-env` values of the configuration files."""
        value = self._settings.get("set-env") or []
        return list(map(str, value)) if isinstance(value, list) else [str(value)]


def _list_config_directories() -> list[Path]:
    return [Path.home(), find_repository_root(), Path.cwd()]


def _parse_assignment(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name.strip() or "\0" in text:
        raise InvalidSetting("Each of Aider's set-env values must be NAME=VALUE, without a NUL character.")
    return name.strip(), value.strip()
