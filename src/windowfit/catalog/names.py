"""Derives lookup candidates from a model name. It removes only affixes that are known not to affect the limits."""

import re
from typing import NamedTuple

# Provider prefixes that gateways use, and the corresponding provider names in the snapshot.
_PROVIDER_ALIASES = {
    "azure_ai": "azure",
    "bedrock_converse": "bedrock",
    "bedrock_mantle": "bedrock",
    "cohere_chat": "cohere",
    "dashscope": "alibaba",
    "fireworks_ai": "fireworks",
    "models": "gemini",
    "together_ai": "together",
    "vertex_ai": "vertex",
    "x-ai": "xai",
}
# The name after one of these prefixes may be listed only under the model's vendor.
_RESELLERS = ("azure", "google", "openrouter", "vertex")

BEDROCK_REGION = re.compile(r"^(?:us|us-gov|eu|apac|au|ca|jp|in|global)\.")
_BEDROCK_PATH = re.compile(
    r"^(?:arn:aws[\w-]*:bedrock:[^/]*:(?:foundation-model|inference-profile)"
    r"|bedrock/(?:converse|invoke|[a-z-]+-\d))/"
)
_VERTEX_PATH = re.compile(r"^(?:projects/[^/]+/locations/[^/]+/)?publishers/[^/]+/models/")
_FINE_TUNED_NAME = re.compile(r"ft:(?P<openai_base>[^:]+)(?::.*)?|(?P<azure_base>.+)\.ft-.+")
_OPENROUTER_VARIANT = re.compile(r":(?:nitro|floor|online|exacto|thinking)$")
_VERSION_SUFFIX = re.compile(r"[-@](?:20\d\d-\d\d-\d\d|20\d{6}|00\d|latest|default)$")


class NameCandidate(NamedTuple):
    """A name to look up in the snapshot."""

    provider: str | None
    """None looks among the names that need no provider prefix."""
    name: str
    has_same_prices: bool = True
    """Whether the prices of the matching entry apply to the requested model."""


def list_interpretations(name: str) -> list[list[NameCandidate]]:
    """Return the interpretations of `name`: as a provider prefix and a model, and as a model without a prefix.

    Each interpretation is a list of candidates, the most specific first.
    """
    name = name.strip().lower().replace("%3a", ":").replace("%2f", "/")
    name = _BEDROCK_PATH.sub("bedrock/", name)
    name = _VERTEX_PATH.sub("vertex/", name)
    base_name = _OPENROUTER_VARIANT.sub("", name)
    if base_name != name and "/" in name:
        openrouter_name = "openrouter/" + base_name.removeprefix("openrouter/")
        return [_list_candidates(None, name) + _list_prefixed_candidates(openrouter_name)]
    return [_list_prefixed_candidates(name), _list_candidates(None, name)]


def _list_prefixed_candidates(name: str, is_nested: bool = False) -> list[NameCandidate]:
    """Return the candidates for `provider/model`. A reseller's prefix can be followed by one nested prefix."""
    prefix, _, model_name = name.partition("/")
    provider = _PROVIDER_ALIASES.get(prefix, prefix)
    candidates = _list_candidates(provider, model_name)
    if provider in _RESELLERS:
        candidates += _list_candidates(None, model_name)
        if not is_nested:
            candidates += _list_prefixed_candidates(model_name, is_nested=True)
    return candidates


def _list_candidates(provider: str | None, name: str) -> list[NameCandidate]:
    """Return the candidates for `name` at `provider`, with and without its region and its version suffix."""
    fine_tuned = _FINE_TUNED_NAME.fullmatch(name)
    base_name = (fine_tuned["openai_base"] or fine_tuned["azure_base"]) if fine_tuned else name
    regionless_name = BEDROCK_REGION.sub("", base_name)
    variants = (base_name, regionless_name, f"{regionless_name}:0", _VERSION_SUFFIX.sub("", base_name))
    # A fine-tuned model has the limits of its base model, but higher prices.
    candidates = [NameCandidate(provider, variant, has_same_prices=not fine_tuned) for variant in variants]
    if fine_tuned:
        candidates.insert(0, NameCandidate(provider, f"ft:{base_name}"))
    return candidates
