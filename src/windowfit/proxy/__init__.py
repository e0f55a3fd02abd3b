"""A reverse proxy that fits each request and forwards it to one upstream server."""

from windowfit.errors import require_extra

with require_extra("serve", "The proxy"):
    from windowfit.proxy.processes import serve
    from windowfit.proxy.server import open_proxy
    from windowfit.proxy.settings import ProxySettings

__all__ = ["ProxySettings", "open_proxy", "serve"]
