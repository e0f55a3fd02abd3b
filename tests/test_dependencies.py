"""pyproject.toml declares what the package imports, and constraints.txt pins what it declares."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
RUNTIME_REQUIREMENTS = list(
    chain(PYPROJECT["project"]["dependencies"], *PYPROJECT["project"]["optional-dependencies"].values())
)
# An adapter imports the SDK or framework that it adapts, which its caller has installed.
ADAPTED_MODULES = {"anthropic", "botocore", "google", "httpx2", "langchain", "langchain_core", "litellm", "urllib3"}


def parse_names(requirements):
    return {canonicalize_name(Requirement(requirement).name) for requirement in requirements}


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_each_imported_library_is_declared():
    modules = {module for path in (ROOT / "src").rglob("*.py") for module in iter_imported_modules(path)}
    modules -= {*sys.stdlib_module_names, *ADAPTED_MODULES, "windowfit"}
    distributions = packages_distributions()
    declared_names = parse_names(RUNTIME_REQUIREMENTS)
    assert {module for module in modules if not parse_names(distributions.get(module, ())) & declared_names} == set()


def test_each_requirement_is_pinned():
    declared_names = parse_names(chain(RUNTIME_REQUIREMENTS, *PYPROJECT["dependency-groups"].values()))
    assert declared_names <= parse_names((ROOT / "constraints.txt").read_text(encoding="utf-8").split())
