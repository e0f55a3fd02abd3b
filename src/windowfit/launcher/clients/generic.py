"""Any program that uses the official SDK of OpenAI, Anthropic or Gemini, each of which reads a base-URL variable."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from windowfit.launcher.clients.base import ANTHROPIC_URL, GEMINI_URL, OPENAI_URL, Client, Endpoint, Launch
from windowfit.launcher.clients.config_files import list_project_directories, read_dotenv


class _Provider(NamedTuple):
    variable_names: tuple[str, ...]
    """The SDK's variable, and then the aliases that frameworks read."""
    default_url: str
    default_path: str = ""


_PROVIDERS = (
    _Provider(("OPENAI_BASE_URL", "OPENAI_API_BASE"), OPENAI_URL, "/v1"),
    _Provider(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL"), ANTHROPIC_URL),
    _Provider(("GOOGLE_GEMINI_BASE_URL",), GEMINI_URL),
)


class GenericClient(Client):
    name = "other"

    def find_endpoints(self) -> list[Endpoint]:
        return [endpoint for provider in _PROVIDERS for endpoint in _find_provider_endpoints(provider)]

    def build_launch(self, proxy_urls: Mapping[str, str]) -> Launch:
        return Launch(self._command, proxy_urls)


def _find_provider_endpoints(provider: _Provider) -> list[Endpoint]:
    """Return the endpoint of the SDK's variable, and that of each alias which is set."""
    urls_by_name = {name: url for name in provider.variable_names if (url := os.environ.get(name))}
    sdk_name, *_ = provider.variable_names
    if urls_by_name:
        urls_by_name.setdefault(sdk_name, next(iter(urls_by_name.values())))
        return [Endpoint(name, url, provider.default_path) for name, url in urls_by_name.items()]

    # A program that loads `.env` prefers our variable, so the default URL would get a key meant for another server.
    dotenv_paths = (directory / ".env" for directory in list_project_directories())
    dotenv_path = next((path for path in dotenv_paths if path.is_file()), None)
    values = read_dotenv(dotenv_path) if dotenv_path else {}
    names = [name for name in provider.variable_names if values.get(name, provider.default_url) != provider.default_url]
    endpoints = [Endpoint(name, values[name], provider.default_path, dotenv_path) for name in names]
    if sdk_name not in names:
        endpoints.append(Endpoint(sdk_name, provider.default_url, provider.default_path))
    return endpoints
