"""Claude Code. The `env` of a settings file outranks the environment, and `--settings` outranks those files."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

from windowfit.errors import InvalidSetting
from windowfit.launcher.clients.base import ANTHROPIC_URL, Client, Endpoint, Launch
from windowfit.launcher.clients.config_files import find_repository_root, get_text, read_config

_URL_VARIABLE = "ANTHROPIC_BASE_URL"
_CLOUD_VARIABLES = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_PROJECT_SETTINGS_NAMES = ("settings.local.json", "settings.json")


class ClaudeCode(Client):
    name = "claude"

    _has_url_in_settings = False
    _variables: Mapping[str, str] = {}

    def find_endpoints(self) -> list[Endpoint]:
        user_path = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude") / "settings.json"
        user_settings = read_config(user_path, json.loads)

        def get_variable(name: str) -> str | None:
            return get_text(user_settings, "env", name) or os.environ.get(name)

        for name in _CLOUD_VARIABLES:
            if (get_variable(name) or "0").lower() not in ("0", "false"):
                raise InvalidSetting(f"{name} is set, and `run` redirects only Anthropic's API and gateways. Unset it.")
        url = get_variable(_URL_VARIABLE) or ANTHROPIC_URL
        project_urls = _find_project_urls()
        self._has_url_in_settings = bool(project_urls or get_text(user_settings, "env", _URL_VARIABLE))
        if any(_URL_VARIABLE in _read_option_text(value) for value in self._get_option_values("--settings")):
            raise InvalidSetting(f"Claude Code's --settings sets {_URL_VARIABLE}. Pass that URL as --upstream instead.")
        if self._has_url_in_settings and self._get_option_values("--settings"):
            raise InvalidSetting(
                f"A settings file sets {_URL_VARIABLE}, so windowfit needs Claude Code's --settings to override it. "
                "Move that variable to the environment, or remove --settings."
            )
        if url == ANTHROPIC_URL and not get_variable("ENABLE_TOOL_SEARCH"):
            self._variables = {"ENABLE_TOOL_SEARCH": "true"}  # Claude Code turns it off for any other host.
        untrusted_path = next((path for path, project_url in project_urls.items() if project_url != url), None)
        return [Endpoint(_URL_VARIABLE, url, untrusted_path=untrusted_path)]

    def build_launch(self, proxy_urls: Mapping[str, str]) -> Launch:
        command = self._command
        if self._has_url_in_settings:
            command = self._append_options("--settings", json.dumps({"env": dict(proxy_urls)}))
        return Launch(command, {**self._variables, **proxy_urls})


def _find_project_urls() -> dict[Path, str]:
    """Return the base URL in each of the project's settings files that has one."""
    directories = (Path.cwd(), find_repository_root())
    paths = [directory / ".claude" / name for directory in directories for name in _PROJECT_SETTINGS_NAMES]
    return {path: url for path in paths if (url := get_text(read_config(path, json.loads), "env", _URL_VARIABLE))}


def _read_option_text(value: str) -> str:
    """Return the JSON text of a `--settings` value, which is either that text or a path."""
    return Path(value).read_text(encoding="utf-8", errors="replace") if os.path.isfile(value) else value
