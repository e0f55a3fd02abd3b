"""The rule for a model other than the one that the request names: a fallback model or a summariser."""

from dataclasses import replace

from windowfit import catalog
from windowfit.budget import Budget


def get_fallback_budget(budget: Budget, model: str, has_discovered_window: bool = False) -> Budget:
    """Return `budget` without the settings that describe the requested model.

    Its prices never apply to `model`. Its limits and tokenizer apply only if the window of `model` is unknown.
    """
    catalog_entry = catalog.lookup(model)
    if has_discovered_window or (catalog_entry and catalog_entry.window):
        return replace(budget, window=None, input_cap=None, output_cap=None, tokenizer=None, prices=None)
    return replace(budget, prices=None)
