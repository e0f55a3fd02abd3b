"""Wire formats: one package and one `WireFormat` object for each provider API."""

from windowfit.formats.registry import (
    DEFAULT_FORMAT,
    Route,
    get_format,
    get_format_for_model,
    match_route,
    parse_request,
)

__all__ = ["DEFAULT_FORMAT", "Route", "get_format", "get_format_for_model", "match_route", "parse_request"]
