"""opencode. It reports its own merged configuration, and `OPENCODE_CONFIG_CONTENT` outranks its files."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import json5

from windowfit.errors import InvalidSetting
from windowfit.launcher.clients.base import ANTHROPIC_URL, GEMINI_URL, OPENAI_URL, Client, Endpoint, Launch
from windowfit.launcher.clients.config_files import get_text

_CONTENT_VARIABLE = "OPENCODE_CONFIG_CONTENT"
_TOP_LEVEL_OBJECT = re.compile(r"^\{$.*?^\}$", re.MULTILINE | re.DOTALL)
_GEMINI_PACKAGE = "@ai-sdk/google"
# The packages whose requests windowfit can fit, each with the variable and the URL that it falls back on.
_DEFAULTS_BY_PACKAGE = {
    "@ai-sdk/anthropic": ("ANTHROPIC_BASE_URL", f"{ANTHROPIC_URL}/v1"),
    "@ai-sdk/openai": ("OPENAI_BASE_URL", OPENAI_URL),
    _GEMINI_PACKAGE: ("", f"{GEMINI_URL}/v1beta"),
    "@ai-sdk/openai-compatible": ("", ""),
    "@openrouter/ai-sdk-provider": ("", "https://openrouter.ai/api/v1"),
}


class Opencode(Client):
    name = "opencode"

    def find_endpoints(self) -> list[Endpoint]:
        """Return an endpoint, named by its id, for each active provider whose models share one base URL."""
        # The queries are sequential, because two concurrent first starts of opencode can fail.
        models = self._query_objects("models", "--verbose")
        config, *_ = self._query_objects("debug", "config")
        models_by_provider = defaultdict(list)
        for model in models:
            models_by_provider[get_text(model, "providerID") or ""].append(model)

        endpoints = []
        for provider, provider_models in models_by_provider.items():
            packages = {get_text(model, "api", "npm") for model in provider_models}
            if not packages <= _DEFAULTS_BY_PACKAGE.keys():
                continue
            configured_url = get_text(config, "provider", provider, "options", "baseURL")
            url, *other_urls = {configured_url or _get_model_url(model) for model in provider_models}
            if url and not other_urls and "${" not in url:
                endpoints.append(Endpoint(provider, url, "/v1beta" if packages == {_GEMINI_PACKAGE} else "/v1"))
        if not endpoints:
            raise InvalidSetting("opencode has no provider that windowfit can redirect. Set a provider's baseURL.")
        return endpoints

    def build_launch(self, proxy_urls: Mapping[str, str]) -> Launch:
        config = json5.loads(os.environ.get(_CONTENT_VARIABLE) or "{}")
        for provider, url in proxy_urls.items():
            config.setdefault("provider", {}).setdefault(provider, {}).setdefault("options", {})["baseURL"] = url
        return Launch(self._command, {_CONTENT_VARIABLE: json.dumps(config)})

    def _query_objects(self, *arguments: str) -> list[Any]:
        """Return the JSON objects that opencode prints for `arguments`. Raise `InvalidSetting` if it fails."""
        result = self._query_program(*arguments)
        try:
            objects = [json.loads(text) for text in _TOP_LEVEL_OBJECT.findall(result.stdout)]
        except ValueError:
            objects = []
        if result.returncode or not objects:
            raise InvalidSetting(
                f"`opencode {' '.join(arguments)}` failed, so the upstream is unknown. Run it to see why."
            )
        return objects


def _get_model_url(model: object) -> str:
    variable_name, default_url = _DEFAULTS_BY_PACKAGE[get_text(model, "api", "npm") or ""]
    return get_text(model, "api", "url") or os.environ.get(variable_name) or default_url
