"""Request fields that are recognised in every format, because gateways and local servers accept each other's."""

from windowfit.formats.json_fields import Json

INHERITED_KEYS = frozenset(
    {
        "anthropic_version",
        "anthropic_beta",
        "store",
        "user",
        "safety_identifier",
        "metadata",
        "labels",
        "provider",
        "inference_geo",
        "service_tier",
        "safetySettings",
        "safety_settings",
        "chat_template_kwargs",
    }
)
"""Fields that identify the caller or control routing and retention. An auxiliary request must keep them."""

CACHE_CONTROL_REJECTION = rb"cache_control|prompt caching"
"""Matches the error of a gateway that does not know this field, and Bedrock's for a model that has no cache."""

_SAMPLING_KEYS = frozenset(
    {
        "temperature",
        "seed",
        "top_p",
        "top_k",
        "min_p",
        "frequency_penalty",
        "presence_penalty",
        "repeat_penalty",
        "repetition_penalty",
        "topP",
        "topK",
        "frequencyPenalty",
        "presencePenalty",
    }
)
_OUTPUT_CONSTRAINT_KEYS = (
    "audio",
    "grammar",
    "json_schema",
    "guided_json",
    "guided_regex",
    "guided_grammar",
    "structured_outputs",
)


def select_sampling_fields(fields: Json) -> Json:
    """Return the fields that control token sampling, nested as they are in `fields`."""
    config = _get_generation_config(fields)
    sampling = {key: value for key, value in (config or fields).items() if key in _SAMPLING_KEYS}
    return {"generationConfig": sampling} if config and sampling else sampling


def has_output_constraint(fields: Json) -> bool:
    """Return whether `fields` requests output other than free text: JSON, a grammar or audio."""
    config = _get_generation_config(fields)
    mime_type = config.get("responseMimeType") or config.get("response_mime_type") or "text/plain"
    response_format = fields.get("response_format") or (fields.get("text") or {}).get("format") or {}
    return (
        mime_type != "text/plain"
        or response_format.get("type", "text") != "text"
        or any(fields.get(key) for key in _OUTPUT_CONSTRAINT_KEYS)
    )


def _get_generation_config(fields: Json) -> Json:
    return fields.get("generationConfig") or fields.get("generation_config") or {}
