"""Checks a fitted request against each provider's rules and the guarantees of `fit`. It shares no code with `fit`."""

import json
import re
from functools import cache
from itertools import pairwise

from conversations import TURN_FIELDS

INSTRUCTION_ROLES = ("system", "developer")
_INSTRUCTION_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
_TOOL_RESULT_FIELDS = {"tool_use_id", "functionResponse", "function_response", "toolResult"}
_OUTPUT_LIMIT_FIELDS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "maxOutputTokens",
    "maxTokens",
    "num_predict",
)
_THINKING_LIMIT_FIELDS = ("budget_tokens", "thinkingBudget", "thinking_budget")
_MAX_METADATA_LENGTH = 20
"""A longer scalar in a content block is content. A shorter one may be a type name."""
_MAX_CACHE_BREAKPOINTS = 4
_MIN_THINKING_TOKENS = 1024
_PREFIX_BOUND_MODEL_PATTERN = re.compile(r"(opus|sonnet|haiku)-5-5|(fable|mythos)-5-[12]")
_BROKEN_CHARACTER_PATTERN = re.compile("[\ufffd\ud800-\udfff]")


def collect_scalars(value):
    """Return every string and number inside a JSON value, as text."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [scalar for item in value for scalar in collect_scalars(item)]
    return [] if value is None or isinstance(value, bool) else [str(value)]


def join_scalars(value):
    """Return every string and number inside a JSON value, one a line."""
    return "\n".join(collect_scalars(value))


def get_turns(api, request):
    """Return the messages or items of `request`."""
    items = request.get(TURN_FIELDS[api])
    return [{"role": "user", "content": items}] if isinstance(items, str) else _to_list(items)


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _to_list(value):
    """Return `value` as a list. Gemini accepts one object in place of a list."""
    return [value] if isinstance(value, dict) else value or []


def _get_blocks(item):
    content = item.get("content", item.get("parts")) or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [block for block in _to_list(content) if isinstance(block, dict)]


def _get_texts(item):
    return [block["text"] for block in _get_blocks(item) if isinstance(block.get("text"), str) and block["text"]]


def _get_user_blocks(api, item):
    """Return the blocks of `item` that the user wrote or attached."""
    default_role = "user" if api == "gemini" else None
    if item.get("role", default_role) != "user":
        return []
    return [block for block in _get_blocks(item) if not block.keys() & _TOOL_RESULT_FIELDS]


def _get_instruction_messages(api, request):
    """Return the texts of each system or developer message."""
    return [_get_texts(item) for item in get_turns(api, request) if item.get("role") in INSTRUCTION_ROLES]


def _get_protected_texts(api, request):
    """Return the instructions, and the current question with its attachments."""
    texts = []
    for key in _INSTRUCTION_FIELDS:
        value = request.get(key)
        texts += _get_texts(value if isinstance(value, dict) else {"content": value})
    for message_texts in _get_instruction_messages(api, request):
        texts += message_texts
    question = next(filter(None, (_get_user_blocks(api, item) for item in reversed(get_turns(api, request)))), [])
    texts += _get_texts({"content": question})
    return texts + [scalar for scalar in collect_scalars(question) if len(scalar) > _MAX_METADATA_LENGTH]


def _get_tool_names(request):
    if "tools" in request.get("toolConfig", {}):
        return {tool["toolSpec"]["name"] for tool in request["toolConfig"]["tools"] if "toolSpec" in tool}
    groups = [
        tool.get("functionDeclarations", tool.get("function_declarations", tool))
        for tool in _to_list(request.get("tools"))
    ]
    return {tool.get("function", tool).get("name") for group in groups for tool in _to_list(group)}


def _check_openai_chat(request, original):
    messages = request["messages"]
    pending_ids = []
    for message in messages:
        if message["role"] == "tool":
            if message.get("tool_call_id") in pending_ids:
                pending_ids.remove(message.get("tool_call_id"))
            else:
                yield "a result without its call"
            continue
        if pending_ids:
            yield "a call without its result"
        calls = message.get("tool_calls") or []
        pending_ids = [call.get("id") for call in calls]
        if not all(is_json(call["function"].get("arguments") or "{}") for call in calls if "function" in call):
            yield "arguments are not JSON"
        if not calls and not message.get("content"):
            yield "an empty message"
    if pending_ids:
        yield "a call without its result"
    roles = [message["role"] for message in messages]
    if "system" in roles[1:]:
        yield "a system message that is not first"
    if ("user", "user") in pairwise(roles):
        yield "two user turns in a row"
    if next((role for role in roles if role not in INSTRUCTION_ROLES), None) != "user":
        yield "does not open with the user"


def _check_openai_responses(request, original):
    items = get_turns("openai-responses", request)
    original_items = get_turns("openai-responses", original)
    call_ids = {item["call_id"] for item in items if item.get("type", "").endswith("_call") and "call_id" in item}
    output_ids = {item["call_id"] for item in items if item.get("type", "").endswith("_output") and "call_id" in item}
    for call_id in call_ids ^ output_ids:
        yield f"{call_id} is only half of a pair"
    if not all(is_json(item.get("arguments") or "{}") for item in items if item.get("type") == "function_call"):
        yield "arguments are not JSON"
    original_by_id = {item["id"]: item for item in original_items if item.get("id")}
    for key in ("phase", "encrypted_content"):
        if any(item.get(key) != original_by_id.get(item.get("id"), item).get(key) for item in items):
            yield f"an item's {key} changed"
    ids = [item.get("id") for item in items]
    for first, second in pairwise(original_items):
        pair = (first.get("id"), second.get("id"))
        if first.get("type") == "reasoning" and all(pair) and set(pair) & set(ids) and pair not in pairwise(ids):
            yield "reasoning is separated from the item that follows it"


def _get_thinking_prefixes(request):
    """Return, by the signature of each thinking block, all that precedes the block except other thinking."""
    prefix = [request.get("system"), sorted(json.dumps(tool) for tool in request.get("tools") or ())]
    prefixes = {}
    for message in request["messages"]:
        for block in _get_blocks(message):
            if block.get("type") == "thinking":
                prefixes[block.get("signature")] = json.dumps(prefix)
            else:
                prefix.append({key: value for key, value in block.items() if key != "cache_control"})
    return prefixes


def _check_anthropic(request, original):
    messages = request["messages"]
    pending_ids = set()
    for message in messages:
        blocks = _get_blocks(message)
        results = [block for block in blocks if block.get("type") == "tool_result"]
        if {block["tool_use_id"] for block in results} != pending_ids:
            yield "calls and results do not pair"
        if blocks[: len(results)] != results:
            yield "text ahead of a result"
        if not blocks or any(block.get("type") == "text" and not block["text"].strip() for block in blocks):
            yield "empty content"
        calls = [block for block in blocks if block.get("type") == "tool_use"]
        if not all(isinstance(block["input"], dict) for block in calls):
            yield "a call's input is not an object"
        pending_ids = {block["id"] for block in calls}
    if pending_ids:
        yield "calls and results do not pair"
    if not messages or messages[0]["role"] != "user":
        yield "does not open with the user"
    role_initials = "".join(message["role"][0] for message in messages)
    if re.search("(?<![us])s|su", role_initials):
        yield "a system message that is not between the user and the assistant"
    if json.dumps(request).count('"cache_control"') > _MAX_CACHE_BREAKPOINTS:
        yield "more than four cache breakpoints"
    thinking = request.get("thinking") or {}
    if "budget_tokens" in thinking and not _MIN_THINKING_TOKENS <= thinking["budget_tokens"] < request["max_tokens"]:
        yield "the thinking budget is not below max_tokens"
    is_prefix_bound = _PREFIX_BOUND_MODEL_PATTERN.search(request.get("model", ""))
    if is_prefix_bound and not _get_thinking_prefixes(request).items() <= _get_thinking_prefixes(original).items():
        yield "thinking kept after its prefix changed"


def _get_part_values(item, camel_case_key, snake_case_key):
    values = (block.get(camel_case_key) or block.get(snake_case_key) for block in _get_blocks(item))
    return [value for value in values if value]


def _check_gemini(request, original):
    items = get_turns("gemini", request)
    pending_count = 0
    has_unsigned_call = False
    for item in items:
        calls = _get_part_values(item, "functionCall", "function_call")
        responses = _get_part_values(item, "functionResponse", "function_response")
        if item.get("role") != "model":
            if len(responses) != pending_count:
                yield "calls and results do not pair"
            pending_count = 0
        pending_count += len(calls)
        if not all(isinstance(response.get("response"), dict) for response in responses):
            yield "a response is not an object"
        if not _get_blocks(item):
            yield "empty content"
        if _get_user_blocks("gemini", item) and _get_texts(item):
            has_unsigned_call = False
        elif calls and not _get_part_values(item, "thoughtSignature", "thought_signature"):
            has_unsigned_call = True
    if has_unsigned_call:
        yield "a call in the current turn without its signature"
    if pending_count:
        yield "calls and results do not pair"
    if not items or items[0].get("role", "user") != "user":
        yield "does not open with the user"


def _check_ollama(request, original):
    from ollama import Message

    pending_names = []
    for message in request["messages"]:
        Message.model_validate(message | {"images": None})
        if message["role"] == "tool":
            if message.get("tool_name") in pending_names:
                pending_names.remove(message["tool_name"])
            else:
                yield "a result without its call"
            continue
        if pending_names:
            yield "a call without its result"
        pending_names = [call["function"]["name"] for call in message.get("tool_calls") or ()]
        if not (pending_names or message.get("content") or message.get("images")):
            yield "an empty message"
    if pending_names:
        yield "a call without its result"
    roles = [message["role"] for message in request["messages"]]
    if next((role for role in roles if role != "system"), None) != "user":
        yield "does not open with the user"


@cache
def _load_converse_shape():
    from botocore.session import get_session

    return get_session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def _check_converse(request, original):
    from botocore.validate import ParamValidator

    report = ParamValidator().validate(request, _load_converse_shape())
    yield from re.sub(r"\[\d+]", "[]", report.generate_report()).splitlines()
    pending_ids = set()
    for message in request["messages"]:
        blocks = message["content"]
        results = [block for block in blocks if "toolResult" in block]
        if {block["toolResult"]["toolUseId"] for block in results} != pending_ids:
            yield "calls and results do not pair"
        if blocks[: len(results)] != results:
            yield "text ahead of a result"
        if not blocks or any(not block.get("text", "not a text block").strip() for block in blocks):
            yield "empty content"
        pending_ids = {block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block}
    if pending_ids:
        yield "calls and results do not pair"
    role_initials = "".join(message["role"][0] for message in request["messages"])
    if not role_initials.startswith("u"):
        yield "does not open with the user"
    if re.search("uu|aa", role_initials):
        yield "roles do not alternate"
    if json.dumps(request, default=str).count('"cachePoint"') > _MAX_CACHE_BREAKPOINTS:
        yield "more than four cache breakpoints"


_PROVIDER_CHECKS = {
    "openai-chat": _check_openai_chat,
    "openai-responses": _check_openai_responses,
    "anthropic": _check_anthropic,
    "gemini": _check_gemini,
    "ollama": _check_ollama,
    "bedrock-converse": _check_converse,
}


def _remove_limits(value):
    if not isinstance(value, dict):
        return value
    limit_fields = _OUTPUT_LIMIT_FIELDS + _THINKING_LIMIT_FIELDS
    return {key: _remove_limits(item) for key, item in value.items() if key not in limit_fields}


def _get_trailing_texts(api, request):
    """Return the texts of the last turn if it is a prefill or a system message."""
    items = get_turns(api, request)
    if items and items[-1].get("role") in ("assistant", "model", *INSTRUCTION_ROLES):
        return _get_texts(items[-1])
    return []


def _check_guarantees(api, original, fitted):
    fitted_text = join_scalars(fitted)
    if not all(text in fitted_text for text in _get_protected_texts(api, original)):
        yield "lost instructions or the question"
    if _BROKEN_CHARACTER_PATTERN.search(fitted_text) and not _BROKEN_CHARACTER_PATTERN.search(join_scalars(original)):
        yield "a character cut in half"
    trailing_texts = _get_trailing_texts(api, original)
    if trailing_texts and _get_texts(get_turns(api, fitted)[-1]) != trailing_texts:
        yield "a prefill or trailing note is no longer last"
    if _get_tool_names(original) and not _get_tool_names(fitted):
        yield "no tool left"
    original_fields = _remove_limits(original)
    fitted_fields = _remove_limits(fitted)
    for fields in (original_fields, fitted_fields):
        fields.get("toolConfig", {}).pop("tools", None)
    required_names = collect_scalars([fitted_fields.get(key) for key in ("tool_choice", "toolConfig", "tool_config")])
    if (_get_tool_names(original) - _get_tool_names(fitted)) & set(required_names):
        yield "lost a tool that the request names"
    if _get_instruction_messages(api, original) != _get_instruction_messages(api, fitted):
        yield "instructions were edited"
    for key in (original_fields.keys() | fitted_fields.keys()) - {TURN_FIELDS[api], "tools"}:
        if original_fields.get(key, {}) != fitted_fields.get(key, {}):
            yield f"the field {key} changed"


def find_provider_violations(api, request):
    """Return a sorted description of each of the provider's rules that `request` violates."""
    return sorted(_PROVIDER_CHECKS[api](request, request))


def find_violations(api, original, fitted):
    """Return a sorted description of each rule that `fitted` violates and `original` did not."""
    check_provider_rules = _PROVIDER_CHECKS[api]
    violations = set(check_provider_rules(fitted, original)) - set(check_provider_rules(original, original))
    return sorted(violations.union(_check_guarantees(api, original, fitted)))
