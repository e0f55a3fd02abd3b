"""Identifies the tenant of a request. Each tenant has separate summaries, lore state, calibration and statistics."""

import re
from http import HTTPStatus
from urllib.parse import parse_qs

from windowfit.calls import HttpRequest
from windowfit.proxy.errors import RejectedRequest
from windowfit.proxy.health import StoreMonitor
from windowfit.proxy.settings import ProxySettings
from windowfit.store import Store
from windowfit.store.tenant_ids import TENANT_ID_BYTES

_CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_BEARER_SCHEME = re.compile(r"\Abearer\s+", re.IGNORECASE)
_CREDENTIAL_SEPARATOR = re.compile(r"[\s,]")
_HASHED_TENANT = re.compile(f"[0-9a-f]{{{2 * TENANT_ID_BYTES}}}")
_MAX_TENANT_LENGTH = 64


class TenantResolver:
    """Reads the tenant from the header `tenant_header`, or derives it from the request's credentials."""

    def __init__(self, settings: ProxySettings, store: Store, store_monitor: StoreMonitor) -> None:
        self._store = store
        self._store_monitor = store_monitor
        self._header_name = settings.tenant_header
        self._has_hashed_tenant_budget = any(map(_HASHED_TENANT.fullmatch, settings.tenants))
        self._has_tenant_quota = any(quota.scope == "tenant" for quota in settings.budget.quotas)

    async def resolve_tenant(self, request: HttpRequest) -> str:
        """Return the value of the tenant header, or else a keyed hash of the credentials, or else an empty string.

        Raise `RejectedRequest` if the header is invalid, or if the request could escape its tenant's limits.
        """
        tenant = request.headers.get(self._header_name, "").strip() if self._header_name else ""
        if len(tenant) > _MAX_TENANT_LENGTH or not tenant.isprintable():
            raise RejectedRequest(
                HTTPStatus.BAD_REQUEST,
                f"{self._header_name} must be a name of up to {_MAX_TENANT_LENGTH} printable characters.",
            )
        if tenant:
            return tenant
        credentials = _join_credentials(request)
        if not credentials:
            return ""
        if self._has_tenant_quota and _CREDENTIAL_SEPARATOR.search(credentials):
            raise RejectedRequest(
                HTTPStatus.BAD_REQUEST,
                "A quota applies to each API key, and the request has more than one, or a scheme other than Bearer. "
                "Send one key, or set the proxy's tenant_header.",
            )
        if not self._store.tenant_ids.has_key:
            await self._load_hash_key()
        return self._store.tenant_ids.get_id(credentials)

    async def _load_hash_key(self) -> None:
        """Try to load the key. Once a check has failed, no request waits for the next one."""
        if self._store_monitor.is_available:
            await self._store_monitor.check_store()
        else:
            self._store_monitor.start_check()
        if self._has_hashed_tenant_budget and not self._store.tenant_ids.has_key:
            raise RejectedRequest(
                HTTPStatus.SERVICE_UNAVAILABLE,
                "The store has been unavailable since the proxy started, so this key's budget is unknown. Retry later.",
            )


def _join_credentials(request: HttpRequest) -> str:
    """Return every key in `request`, because some clients fill one header with a placeholder that all users share."""
    keys = {_BEARER_SCHEME.sub("", request.headers.get(name, "")).strip() for name in _CREDENTIAL_HEADERS}
    _, _, query = request.target.partition("?")
    keys.update(parse_qs(query).get("key", ()))
    return "\n".join(sorted(keys - {""}))
