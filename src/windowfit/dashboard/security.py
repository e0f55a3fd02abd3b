"""Access control and security headers.

Without a token, the client and the `Host` header must both be loopback, which prevents DNS rebinding. With a token,
any `Host` is accepted, because a browser sends the cookie only to the host that set it.
"""

import hashlib
import ipaddress
import os
import secrets
from urllib.parse import quote, urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from windowfit.errors import InvalidSetting

TOKEN_VARIABLE = "WINDOWFIT_UI_TOKEN"
_MIN_TOKEN_LENGTH = 16
_GENERATED_TOKEN_BYTES = 24
_COOKIE_SUFFIX_LENGTH = 8
_WILDCARD_HOSTS = ("", "0.0.0.0", "::")
_SECURITY_HEADERS = {
    # Trusted Types make the browser reject any attempt by a script to parse a string as markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        ip_address = ipaddress.ip_address(host or "")
    except ValueError:
        return (host or "").lower() == "localhost"
    return (getattr(ip_address, "ipv4_mapped", None) or ip_address).is_loopback


def _get_configured_token() -> str:
    return os.environ.get(TOKEN_VARIABLE, "").strip()


def resolve_token(host: str) -> str | None:
    """Return the token in `TOKEN_VARIABLE`. If it is unset, return a random token, or None if `host` is loopback."""
    if token := _get_configured_token():
        return token
    return None if is_loopback(host) else secrets.token_urlsafe(_GENERATED_TOKEN_BYTES)


def build_server_url(host: str, port: int, token: str | None = None, prefix: str = "/") -> str:
    """Return the URL to print for a server. A token from `TOKEN_VARIABLE` is omitted, to keep it out of logs."""
    if host in _WILDCARD_HOSTS:
        host = "localhost"
    elif ":" in host:
        host = f"[{host}]"
    url = f"http://{host}:{port}{prefix}"
    if token and token != _get_configured_token():
        url += f"?token={quote(token)}"
    return url


def create_access_middleware(host: str, token: str | None) -> Middleware:
    """Return the access check for a server on `host`. Raise `InvalidSetting` if `token` is missing or too short."""
    if token is None and not is_loopback(host):
        raise InvalidSetting(f"The dashboard needs a token to listen on {host!r}. Give one, or listen on 127.0.0.1.")
    if token is not None and len(token) < _MIN_TOKEN_LENGTH:
        raise InvalidSetting(f"The dashboard's token ({TOKEN_VARIABLE}) needs at least {_MIN_TOKEN_LENGTH} characters.")

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        _check_origin(request)
        if token is None:
            _check_loopback(request)
        elif not _is_slash_redirect(request):
            _check_token(request, token)
        return await handler(request)

    return check_access


async def redirect_to_trailing_slash(request: web.Request) -> web.Response:
    """Redirect to the path with a slash, which relative URLs and the cookie need. It reveals nothing, so is public."""
    raise web.HTTPFound(request.rel_url.with_path(f"{request.path}/", keep_query=True))


async def add_security_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")


def _is_slash_redirect(request: web.Request) -> bool:
    return request.match_info.handler is redirect_to_trailing_slash


def _check_origin(request: web.Request) -> None:
    origin = request.headers.get("Origin")
    has_foreign_origin = False
    if origin is not None:
        _, _, origin_host = origin.lower().partition("://")
        has_foreign_origin = origin_host != request.host.lower()
    # Browsers send no Origin for an image or a link. Another site may link to the index page, and to nothing else.
    is_from_other_site = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
    is_index_page = request.path.endswith("/") or _is_slash_redirect(request)
    if has_foreign_origin or (is_from_other_site and not is_index_page):
        raise web.HTTPForbidden(text="Cross-origin requests are refused. A reverse proxy must forward the Host header.")


def _check_loopback(request: web.Request) -> None:
    try:
        hostname = urlsplit(f"//{request.host}").hostname
    except ValueError:
        hostname = None
    if not is_loopback(hostname) or not is_loopback(request.remote):
        raise web.HTTPForbidden(text=f"Open the dashboard at localhost, or set {TOKEN_VARIABLE} to use another name.")


def _check_token(request: web.Request, token: str) -> None:
    """Accept a bearer token or the session cookie. Raise a redirect that sets the cookie for `/?token=`."""
    # All ports of a host share their cookies, so the name depends on the token.
    cookie_name = f"windowfit-{_compute_digest('name', token)[:_COOKIE_SUFFIX_LENGTH]}"
    session = _compute_digest("session", token)
    if request.path.endswith("/") and _is_same_secret(request.query.get("token", ""), token):
        redirect = web.HTTPSeeOther("./")
        # Without a path, the cookie is scoped to the mount point, so the browser never sends it to the proxy's routes.
        redirect.set_cookie(cookie_name, session, path="", httponly=True, samesite="Lax", secure=request.secure or None)
        raise redirect
    bearer_token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    if not (_is_same_secret(bearer_token, token) or _is_same_secret(request.cookies.get(cookie_name, ""), session)):
        raise web.HTTPUnauthorized(
            text="This dashboard needs its token. Open the link that was printed, or add ?token=... to the URL.",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _compute_digest(purpose: str, text: str) -> str:
    return hashlib.sha256(f"{purpose}:{text}".encode(errors="backslashreplace")).hexdigest()


def _is_same_secret(actual: str, expected: str) -> bool:
    """Compare in constant time. Digests are compared because `compare_digest` rejects non-ASCII strings."""
    return secrets.compare_digest(_compute_digest("", actual), _compute_digest("", expected))
