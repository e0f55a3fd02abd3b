"""Derives tenant ids from credentials, with a hash key that all processes on one database share."""

import hmac
import os
from threading import Lock

import sqlalchemy as sa

from windowfit.cache import MEGABYTE
from windowfit.store.database import Database
from windowfit.store.schema import secrets

TENANT_ID_BYTES = 16
_SECRET_NAME = "tenants"
_SECRET_BYTES = 32
_MAX_PENDING_BYTES = 32 * MEGABYTE
_PENDING_ENTRY_OVERHEAD_BYTES = 200


class TenantIds:
    """Until the key is loaded, ids are provisional: they isolate tenants, and `resolve_id` maps them to final ids.

    That mapping needs the credentials, which stay in memory only until the key is loaded.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._shared_secret: bytes | None = None
        self._local_secret = os.urandom(_SECRET_BYTES)
        self._pending_credentials: dict[str, str] = {}
        self._pending_bytes = 0
        self._final_ids: dict[str, str] = {}
        self._lock = Lock()

    @property
    def has_key(self) -> bool:
        return self._shared_secret is not None

    def get_id(self, credential: str) -> str:
        """Return the final id of `credential` if the key is loaded, and otherwise its provisional id."""
        if self._shared_secret is None:
            with self._lock:
                if self._shared_secret is None:
                    return self._create_provisional_id(credential)
        return _hash_credential(self._shared_secret, credential)

    def resolve_id(self, tenant: str) -> str:
        """Return the final id for `tenant`. Raise `StoreError` if it is provisional and the key cannot be loaded."""
        if tenant in self._pending_credentials:
            self.load_key()
        return self._final_ids.get(tenant, tenant)

    def load_key(self) -> None:
        """Load the database's key. If it has none, store the local secret as that key."""
        query = sa.select(secrets.c.value).where(secrets.c.name == _SECRET_NAME)
        with self._database.begin_read() as connection:
            hex_secret = connection.scalar(query)
        if hex_secret is None:
            with self._database.begin_write() as connection:
                row = {"name": _SECRET_NAME, "value": self._local_secret.hex()}
                connection.execute(self._database.build_insert(secrets).on_conflict_do_nothing(), row)
                hex_secret = connection.execute(query).scalar_one()
        secret = bytes.fromhex(hex_secret)
        with self._lock:
            for provisional_id, credential in self._pending_credentials.items():
                self._final_ids[provisional_id] = _hash_credential(secret, credential)
            self._pending_credentials = {}
            self._shared_secret = secret

    def _create_provisional_id(self, credential: str) -> str:
        provisional_id = _hash_credential(self._local_secret, credential)
        if provisional_id not in self._pending_credentials and self._pending_bytes < _MAX_PENDING_BYTES:
            self._pending_credentials[provisional_id] = credential
            self._pending_bytes += len(credential) + _PENDING_ENTRY_OVERHEAD_BYTES
        return provisional_id


def _hash_credential(secret: bytes, credential: str) -> str:
    return hmac.digest(secret, credential.encode(errors="surrogatepass"), "sha256")[:TENANT_ID_BYTES].hex()
