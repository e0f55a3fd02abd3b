"""One live call: fit, send, read, recover and record. It does no I/O: `wrap`, the proxy and the CLI drive it.

`gateway` is the entry point, and `pipeline` runs the stages that docs/architecture.md lists. `retry` repeats them until
the provider accepts a request, and `reply_loop` until the reply is complete.
"""

from typing import TYPE_CHECKING

from windowfit.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from windowfit.calls.context import CallOptions
    from windowfit.calls.gateway import Gateway, LiveCall
    from windowfit.calls.http import HttpRequest, ResponseHead
    from windowfit.formats.registry import match_route

__all__ = ["CallOptions", "Gateway", "HttpRequest", "LiveCall", "ResponseHead", "match_route"]

_EXPORTS = {
    "calls.context": ("CallOptions",),
    "calls.gateway": ("Gateway", "LiveCall"),
    "calls.http": ("HttpRequest", "ResponseHead"),
    "formats.registry": ("match_route",),
}

if not TYPE_CHECKING:  # Imported on first use, since the store needs `record` and none of the fitter.
    __getattr__ = create_lazy_getattr(__name__, _EXPORTS)
