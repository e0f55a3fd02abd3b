"""Imports the names that a package exports on first use, so that a program loads only the modules that it needs."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

from windowfit.errors import require_extra


def create_lazy_getattr(
    package: str, exports: Mapping[str, Sequence[str]], required_extra: tuple[str, str] | None = None
) -> Callable[[str], Any]:
    """Return a module-level `__getattr__` for `package`.

    `exports` maps a module path, relative to `windowfit`, to the names that come from it. A name that equals the path
    exports the module itself. `required_extra` holds the `extra` and `feature` arguments of `require_extra`.
    """

    def import_attribute(name: str) -> Any:
        for module_path, names in exports.items():
            if name in names:
                with require_extra(*required_extra) if required_extra else nullcontext():
                    module = import_module(f"windowfit.{module_path}")
                value = module if name == module_path else getattr(module, name)
                return vars(sys.modules[package]).setdefault(name, value)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return import_attribute
