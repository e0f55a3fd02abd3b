"""Only a missing third-party module is reported as a missing extra."""

from importlib import import_module

import pytest

from windowfit.errors import MissingExtra, require_extra


def test_a_missing_dependency_names_its_extra():
    with pytest.raises(MissingExtra, match=r"The proxy needs the `serve` extra"), require_extra("serve", "The proxy"):
        import_module("a_package_that_is_not_installed")


def test_an_internal_import_error_is_not_converted():
    with pytest.raises(ModuleNotFoundError, match=r"windowfit\.none"), require_extra("serve", "The proxy"):
        import_module("windowfit.none")
    with pytest.raises(ImportError, match="cannot import name"), require_extra("serve", "The proxy"):
        from windowfit.errors import none  # noqa: F401
