"""The dashboard: static pages, and JSON endpoints that expose the lower layers to them."""

from windowfit.dashboard.app import create_app
from windowfit.dashboard.security import build_server_url, resolve_token

__all__ = ["build_server_url", "create_app", "resolve_token"]
