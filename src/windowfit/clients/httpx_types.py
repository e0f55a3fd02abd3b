"""Works with the types of httpx and httpx2 without importing either. The SDKs accept both, and they do not mix."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from windowfit.calls.http import Header

_MODULE_NAMES = ("httpx", "httpx2")


class HttpxResponse:
    """Adapts a streamed httpx response to `HttpResponse`."""

    def __init__(self, response: Any, *, is_async: bool) -> None:
        self.status: int = response.status_code
        self.headers: list[Header] = response.headers.multi_items()
        self.read: Callable[[], Any]
        self.close: Callable[[], Any]
        if is_async:
            self.read = partial(anext, response.aiter_bytes(), b"")
            self.close = response.aclose
        else:
            self.read = partial(next, response.iter_bytes(), b"")
            self.close = response.close


def get_httpx_module(value: object) -> Any:
    """Return the module, httpx or httpx2, that defines the type of `value` or one of its bases, or else None."""
    for base_class in type(value).__mro__:
        package_name, _, _ = base_class.__module__.partition(".")
        if package_name in _MODULE_NAMES:
            return sys.modules[package_name]
    return None


def is_httpx_client(value: object) -> bool:
    httpx = get_httpx_module(value)
    return httpx is not None and isinstance(value, httpx.Client | httpx.AsyncClient)


@cache
def get_subclass(mixin: type, httpx_class: type) -> type:
    """Return a subclass of `mixin` and `httpx_class`, which passes the `isinstance` checks of httpx and the SDKs."""
    return type(mixin.__name__, (mixin, httpx_class), {})


def get_origin(url: Any) -> str:
    """Return the scheme, host and port of an httpx URL."""
    return f"{url.scheme}://{url.netloc.decode()}"
