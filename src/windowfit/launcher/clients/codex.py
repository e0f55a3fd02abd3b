"""Codex CLI. `-c` overrides the base URL of the selected provider."""

import json
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from windowfit.errors import InvalidSetting
from windowfit.launcher.clients.base import OPENAI_URL, Client, Endpoint, Launch
from windowfit.launcher.clients.config_files import get_text, read_config

_BUILT_IN_PROVIDER = "openai"
_CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
_SYSTEM_CONFIG_PATH = Path("/etc/codex/config.toml")


class Codex(Client):
    name = "codex"
    compaction_paths = ("*/responses/compact",)

    def find_endpoints(self) -> list[Endpoint]:
        layers = self._read_config_layers()

        def get_setting(*keys: str) -> str | None:
            return next((value for layer in reversed(layers) if (value := get_text(layer, *keys))), None)

        provider = get_setting("model_provider") or _BUILT_IN_PROVIDER
        if "--oss" not in self._command[: self._options_end]:
            if provider == _BUILT_IN_PROVIDER:
                return [Endpoint("openai_base_url", get_setting("openai_base_url") or self._find_default_url(), "/v1")]
            if url := get_setting("model_providers", provider, "base_url"):
                return [Endpoint(f"model_providers.{provider}.base_url", url, "/v1")]
        raise InvalidSetting(
            "Codex's provider has no base_url to redirect. Define one under [model_providers] in its config.toml, and "
            "select it with model_provider instead of --oss."
        )

    def build_launch(self, proxy_urls: Mapping[str, str]) -> Launch:
        [(name, url)] = proxy_urls.items()
        return Launch(self._append_options("-c", f"{name}={json.dumps(url)}"), {})

    def _read_config_layers(self) -> list[dict[str, Any]]:
        """Return the system's and the user's configuration, the profile and each `-c`, in ascending priority."""
        home = Path(os.environ.get("CODEX_HOME") or Path.home() / ".codex")
        profiles = self._get_option_values("-p", "--profile")[-1:]
        paths = [_SYSTEM_CONFIG_PATH, home / "config.toml", *(home / f"{name}.config.toml" for name in profiles)]
        overrides = map(_parse_override, self._get_option_values("-c", "--config"))
        return [*(read_config(path, tomllib.loads) for path in paths), *overrides]

    def _find_default_url(self) -> str:
        """Return the URL for the kind of login. Codex is asked, so that windowfit reads no credentials."""
        status = self._query_program("login", "status")
        return _CHATGPT_URL if "using ChatGPT" in status.stdout + status.stderr else OPENAI_URL


def _parse_override(text: str) -> dict[str, Any]:
    """Return KEY=VALUE as a nested table. As in Codex, a value that is not TOML is a string."""
    key, _, value_text = text.partition("=")
    try:
        value = tomllib.loads(f"value = {value_text}")["value"]
    except ValueError:
        value = value_text.strip()
    *parent_names, name = key.strip().split(".")
    table = {name: value}
    for parent_name in reversed(parent_names):
        table = {parent_name: table}
    return table
