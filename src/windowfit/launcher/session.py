"""Starts the proxies, points the program at them, and collects the records until it exits."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from urllib.request import getproxies_environment, proxy_bypass

from yarl import URL

from windowfit.calls import CallOptions
from windowfit.calls.caps import has_spending_cap
from windowfit.calls.record import Record
from windowfit.dashboard.security import is_loopback
from windowfit.errors import InvalidSetting
from windowfit.launcher.clients.base import Client, Endpoint
from windowfit.launcher.process import run_program
from windowfit.launcher.summary import SessionSummary
from windowfit.proxy import ProxySettings, open_proxy
from windowfit.proxy.settings import validate_http_url
from windowfit.store import Store

_LOOPBACK_HOST = "127.0.0.1"
_HTTP_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")

type SettingsLoader = Callable[..., ProxySettings]
"""Returns the proxy's settings, with its keyword arguments as overrides."""


class _SummarizingStore(Store):
    def __init__(self, url: str | Path, keep_days: int | None, summary: SessionSummary) -> None:
        super().__init__(url, keep_days=keep_days)
        self._summary = summary

    def record(self, record: Record) -> None:
        self._summary.add_record(record)
        super().record(record)


def run_session(client: Client, load_settings: SettingsLoader, upstream: str | None, summary: SessionSummary) -> int:
    """Run the program of `client`, add each of its calls to `summary`, and return its exit code.

    `upstream` replaces the configured base URLs. Without a configured store, the records last only for this session.
    """
    endpoints = client.find_endpoints()
    base_urls = {endpoint.name: _resolve_base_url(endpoint, upstream) for endpoint in endpoints}
    settings_by_origin = {
        origin: _add_http_proxy(_allow_compaction(load_settings(upstream=origin, host=_LOOPBACK_HOST, port=0), client))
        for origin in dict.fromkeys(str(url.origin()) for url in base_urls.values())
    }
    settings, *_ = settings_by_origin.values()
    configured_url = settings.store or os.environ.get("WINDOWFIT_STORE")
    if settings.budget.quotas and not configured_url:  # A temporary store would reset the quotas in each session.
        raise InvalidSetting("Quotas are counted in a store. Set --store, WINDOWFIT_STORE or `store` under [serve].")
    with tempfile.TemporaryDirectory(prefix="windowfit-") as directory:
        store_url = configured_url or Path(directory, "calls.db")
        with _SummarizingStore(store_url, settings.keep_days, summary) as store:
            return asyncio.run(_run_behind_proxies(client, base_urls, settings_by_origin, store))


async def _run_behind_proxies(
    client: Client, base_urls: Mapping[str, URL], settings_by_origin: Mapping[str, ProxySettings], store: Store
) -> int:
    async with AsyncExitStack() as stack:
        ports_by_origin = {
            origin: await stack.enter_async_context(open_proxy(settings, store))
            for origin, settings in settings_by_origin.items()
        }
        proxy_urls = {
            name: _build_proxy_url(url, ports_by_origin[str(url.origin())]) for name, url in base_urls.items()
        }
        launch = client.build_launch(proxy_urls)
        return await run_program(launch.command, {**os.environ, **_build_proxy_exemption(), **launch.variables})


def _allow_compaction(settings: ProxySettings, client: Client) -> ProxySettings:
    """Return `settings` with the compaction paths of `client` forwarded uncounted, unless spending is capped."""
    if has_spending_cap(CallOptions(budget=settings.budget)):
        return settings
    return replace(settings, uncapped_paths=(*settings.uncapped_paths, *client.compaction_paths))


def _add_http_proxy(settings: ProxySettings) -> ProxySettings:
    """Return `settings` with the HTTP proxy through which the program would have reached its upstream.

    `[serve] http_proxy` is ignored, since the settings file may come from a cloned repository.
    """
    upstream = URL(settings.upstream)
    urls_by_scheme = getproxies_environment()
    scheme = upstream.scheme if upstream.scheme in urls_by_scheme else "all"
    url = urls_by_scheme.get(scheme)
    if not url or is_loopback(upstream.host) or proxy_bypass(upstream.authority):
        return replace(settings, http_proxy=None)
    try:
        http_proxy = validate_http_url(f"{scheme.upper()}_PROXY", url if "://" in url else f"http://{url}")
    except InvalidSetting as error:
        raise InvalidSetting(f"{error} To connect directly, add {upstream.host} to NO_PROXY.") from None
    return replace(settings, http_proxy=http_proxy)


def _resolve_base_url(endpoint: Endpoint, upstream: str | None) -> URL:
    """Return where the requests of `endpoint` go. An `upstream` without a path gets the default path of `endpoint`."""
    if upstream:
        url = URL(validate_http_url("--upstream", upstream))
        return url if url.path.strip("/") else url.with_path(endpoint.default_path, keep_query=True)
    if endpoint.untrusted_path:
        raise InvalidSetting(
            f"{endpoint.untrusted_path} sets {endpoint.name}. windowfit does not send your key to a server that only a "
            "project's file names. If that server is correct, pass its URL as --upstream."
        )
    return URL(validate_http_url(endpoint.name, endpoint.url))


def _build_proxy_url(base_url: URL, port: int) -> str:
    url = str(base_url.with_scheme("http").with_host(_LOOPBACK_HOST).with_port(port))
    return url.removesuffix("/") if base_url.path == "/" else url


def _build_proxy_exemption() -> dict[str, str]:
    """Return the variables that stop the program from sending loopback requests to a configured HTTP proxy."""
    exempt_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if exempt_hosts == "*" or not any(os.environ.get(name) for name in _HTTP_PROXY_VARIABLES):
        return {}
    hosts = f"{exempt_hosts},{_LOOPBACK_HOST}" if exempt_hosts else _LOOPBACK_HOST
    return {"no_proxy": hosts, "NO_PROXY": hosts}
