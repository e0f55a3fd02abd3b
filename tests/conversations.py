"""Generates deterministic content, and encodes one conversation in any wire format."""

import base64
import io
import json
import random
from dataclasses import dataclass, field
from functools import cache
from itertools import batched

MODELS = {
    "openai-chat": "gpt-4o",
    "openai-responses": "gpt-4.1",
    "anthropic": "claude-sonnet-4-5",
    "gemini": "gemini-2.5-flash",
    "ollama": "llama3.2",
    "bedrock-converse": "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
}
APIS = tuple(MODELS)
TURN_FIELDS = dict.fromkeys(APIS, "messages") | {"openai-responses": "input", "gemini": "contents"}

_WORDS = "tide rope harbour keeper mends lantern slowly under grey morning boats return with salt and wool".split()  # noqa: SIM905
_HAN_CHARACTERS = "灯塔守夜人每天修补绳索记录潮水船只带着盐和羊毛回到港口"
_OLLAMA_WINDOW = 262_144
_SENTENCE_WORDS = 7
_SENTENCE_CHARACTERS = 15
_PNG_URL_PREFIX = "data:image/png;base64,"


def generate_prose(words, seed=0):
    """Return about `words` words of English, and at least one sentence."""
    rng = random.Random(seed)
    sentence_count = max(words // _SENTENCE_WORDS, 1)
    return " ".join(" ".join(rng.choices(_WORDS, k=_SENTENCE_WORDS)).capitalize() + "." for _ in range(sentence_count))


def generate_chinese(characters, seed=0):
    """Return about `characters` characters of Chinese, and at least one sentence."""
    rng = random.Random(seed)
    sentence_count = max(characters // _SENTENCE_CHARACTERS, 1)
    return "".join(
        "".join(rng.choices(_HAN_CHARACTERS, k=_SENTENCE_CHARACTERS - 1)) + "。" for _ in range(sentence_count)
    )


def generate_table(rows, seed=0):
    """Return a JSON object with `rows` records, as text."""
    rng = random.Random(seed)
    records = [{"id": f"BT-{rng.randrange(10**5):05}", "cargo": rng.choice(_WORDS)} for _ in range(rows)]
    return json.dumps({"rows": records})


def generate_log(lines, seed=0):
    """Return a log of `lines` lines."""
    return "\n".join(
        f"09:{index % 60:02} INFO berth {index} {generate_prose(_SENTENCE_WORDS, seed + index)}"
        for index in range(lines)
    )


@cache
def generate_png(side=64):
    """Return a square PNG of `side` pixels, in base64."""
    from PIL import Image

    buffer = io.BytesIO()
    Image.new("L", (side, side)).save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


@dataclass
class User:
    text: str
    image: str = ""


@dataclass
class Assistant:
    text: str
    thought: str = ""


@dataclass
class SystemMessage:
    """A system message among the turns. Gemini has no such message, so it is omitted there."""

    text: str


@dataclass
class ToolStep:
    """Parallel tool calls, one for each entry of `results`."""

    results: list[str]
    thought: str = ""
    arguments: dict = field(default_factory=lambda: {"berth": 4})
    name: str = "look_up"


def build_chat_turns(pairs, words=70, question="When does the ferry leave?"):
    """Return `pairs` exchanges of `words` words a turn, followed by `question`."""
    turns = []
    for user_seed, assistant_seed in batched(range(2 * pairs), 2, strict=True):
        turns += [User(generate_prose(words, user_seed)), Assistant(generate_prose(words, assistant_seed))]
    return [*turns, User(question)]


def build_tool_definition(name="look_up", description="Look a berth up."):
    """Return a format-neutral tool definition."""
    parameters = {"type": "object", "properties": {"berth": {"type": "integer"}}}
    return {"name": name, "description": description, "parameters": parameters}


def build_request_body(api, turns, system="You run the harbour office.", tools=(), limit=100, **fields):
    """Return the request body of `turns` in the format `api`, with `limit` as its output limit.

    A Gemini body also has `model` and a Converse body `modelId`, which the SDKs take beside the body.
    """
    encode_turn = _TURN_ENCODERS[api]
    items = [item for turn_index, turn in enumerate(turns) for item in encode_turn(turn, turn_index)]
    body = {"model": MODELS[api], TURN_FIELDS[api]: items}
    if api in ("openai-chat", "ollama"):
        if system:
            items.insert(0, {"role": "system", "content": system})
        tools = [{"type": "function", "function": definition} for definition in tools]
        optional_fields = {"tools": tools, "max_tokens": limit}
        if api == "ollama":
            options = {"num_ctx": _OLLAMA_WINDOW} | ({"num_predict": limit} if limit else {})
            optional_fields = {"tools": tools, "options": options}
    elif api == "bedrock-converse":
        body["modelId"] = body.pop("model")
        optional_fields = {
            "system": [{"text": system}] if system else None,
            "toolConfig": {"tools": list(map(_encode_converse_tool, tools))} if tools else None,
            "inferenceConfig": {"maxTokens": limit} if limit else None,
        }
    elif api == "openai-responses":
        tools = [{"type": "function", **definition} for definition in tools]
        optional_fields = {"instructions": system, "tools": tools, "max_output_tokens": limit}
    elif api == "anthropic":
        optional_fields = {"system": system, "tools": list(map(_encode_anthropic_tool, tools)), "max_tokens": limit}
    else:
        body["generationConfig"] = {"maxOutputTokens": limit} if limit else {}
        optional_fields = {
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "tools": [{"functionDeclarations": list(tools)}] if tools else None,
        }
    return body | {key: value for key, value in optional_fields.items() if value} | fields


def _encode_anthropic_tool(definition):
    return {
        "name": definition["name"],
        "description": definition["description"],
        "input_schema": definition["parameters"],
    }


def _encode_converse_tool(definition):
    spec = {"name": definition["name"], "description": definition["description"]}
    return {"toolSpec": spec | {"inputSchema": {"json": definition["parameters"]}}}


def _get_results_by_call_id(step, turn_index):
    return {f"call_{turn_index}_{call_index}": result for call_index, result in enumerate(step.results)}


def _has_reasoning(turn):
    return isinstance(turn, Assistant | ToolStep) and bool(turn.thought)


def _build_signature(turn_index):
    return f"sealed{turn_index}"


def _encode_chat_turn(turn, turn_index):
    match turn:
        case User(text, ""):
            return [{"role": "user", "content": text}]
        case User(text, image):
            image_part = {"type": "image_url", "image_url": {"url": _PNG_URL_PREFIX + image}}
            return [{"role": "user", "content": [{"type": "text", "text": text}, image_part]}]
        case Assistant(text):
            return [{"role": "assistant", "content": text}]
        case SystemMessage(text):
            return [{"role": "system", "content": text}]
    results = _get_results_by_call_id(turn, turn_index)
    function = {"name": turn.name, "arguments": json.dumps(turn.arguments)}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in results]
    outputs = [{"role": "tool", "tool_call_id": call_id, "content": result} for call_id, result in results.items()]
    return [{"role": "assistant", "content": None, "tool_calls": calls}, *outputs]


def _encode_responses_turn(turn, turn_index):
    reasoning_items = []
    if _has_reasoning(turn):
        summary = [{"type": "summary_text", "text": turn.thought}]
        item = {"type": "reasoning", "id": f"rs_{turn_index}", "summary": summary}
        reasoning_items.append(item | {"encrypted_content": _build_signature(turn_index)})
    match turn:
        case User(text, image) if image:
            image_part = {"type": "input_image", "image_url": _PNG_URL_PREFIX + image}
            return [{"role": "user", "content": [{"type": "input_text", "text": text}, image_part]}]
        case Assistant(text) if reasoning_items:
            content = [{"type": "output_text", "text": text}]
            message = {"type": "message", "id": f"msg_{turn_index}", "role": "assistant", "content": content}
            return [*reasoning_items, message]
        case User() | Assistant() | SystemMessage():
            return _encode_chat_turn(turn, turn_index)
    calls = []
    outputs = []
    for call_id, result in _get_results_by_call_id(turn, turn_index).items():
        call = {"type": "function_call", "name": turn.name, "arguments": json.dumps(turn.arguments), "call_id": call_id}
        if reasoning_items:
            call["id"] = "fc_" + call_id
        calls.append(call)
        outputs.append({"type": "function_call_output", "call_id": call_id, "output": result})
    return [*reasoning_items, *calls, *outputs]


def _encode_anthropic_turn(turn, turn_index):
    thinking_blocks = []
    if _has_reasoning(turn):
        thinking_blocks.append(
            {"type": "thinking", "thinking": turn.thought, "signature": _build_signature(turn_index)}
        )
    match turn:
        case User(text, image) if image:
            image_block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": image}}
            return [{"role": "user", "content": [image_block, {"type": "text", "text": text}]}]
        case Assistant(text) if thinking_blocks:
            return [{"role": "assistant", "content": [*thinking_blocks, {"type": "text", "text": text}]}]
        case User() | Assistant() | SystemMessage():
            return _encode_chat_turn(turn, turn_index)
    results = _get_results_by_call_id(turn, turn_index)
    calls = [{"type": "tool_use", "id": call_id, "name": turn.name, "input": turn.arguments} for call_id in results]
    outputs = [
        {"type": "tool_result", "tool_use_id": call_id, "content": result} for call_id, result in results.items()
    ]
    return [{"role": "assistant", "content": [*thinking_blocks, *calls]}, {"role": "user", "content": outputs}]


def _encode_gemini_turn(turn, turn_index):
    signature_field = {"thoughtSignature": _build_signature(turn_index)} if _has_reasoning(turn) else {}
    match turn:
        case User(text, image):
            image_parts = [{"inlineData": {"mimeType": "image/png", "data": image}}] if image else []
            return [{"role": "user", "parts": [{"text": text}, *image_parts]}]
        case Assistant(text):
            return [{"role": "model", "parts": [{"text": text, **signature_field}]}]
        case SystemMessage():
            return []
    calls = [{"functionCall": {"name": turn.name, "args": turn.arguments}} for _ in turn.results]
    calls[0] |= signature_field
    outputs = [json.loads(result) if result.startswith('{"') else {"output": result} for result in turn.results]
    responses = [{"functionResponse": {"name": turn.name, "response": output}} for output in outputs]
    return [{"role": "model", "parts": calls}, {"role": "user", "parts": responses}]


def _encode_ollama_turn(turn, turn_index):
    thinking_field = {"thinking": turn.thought} if _has_reasoning(turn) else {}
    match turn:
        case User(text, image) if image:
            return [{"role": "user", "content": text, "images": [image]}]
        case User() | Assistant() | SystemMessage():
            return [message | thinking_field for message in _encode_chat_turn(turn, turn_index)]
    calls = [{"function": {"name": turn.name, "arguments": turn.arguments}} for _ in turn.results]
    outputs = [{"role": "tool", "tool_name": turn.name, "content": result} for result in turn.results]
    return [{"role": "assistant", "tool_calls": calls, **thinking_field}, *outputs]


def _encode_converse_turn(turn, turn_index):
    reasoning_blocks = []
    if _has_reasoning(turn):
        reasoning = {"text": turn.thought, "signature": _build_signature(turn_index)}
        reasoning_blocks.append({"reasoningContent": {"reasoningText": reasoning}})
    match turn:
        case User(text, image):
            image_blocks = [{"image": {"format": "png", "source": {"bytes": image}}}] if image else []
            return [{"role": "user", "content": [*image_blocks, {"text": text}]}]
        case Assistant(text):
            return [{"role": "assistant", "content": [*reasoning_blocks, {"text": text}]}]
        case SystemMessage(text):
            return [{"role": "system", "content": [{"text": text}]}]
    calls = []
    outputs = []
    for call_id, result in _get_results_by_call_id(turn, turn_index).items():
        calls.append({"toolUse": {"toolUseId": call_id, "name": turn.name, "input": turn.arguments}})
        block = {"json": json.loads(result)} if result.startswith('{"') else {"text": result}
        outputs.append({"toolResult": {"toolUseId": call_id, "content": [block]}})
    return [{"role": "assistant", "content": [*reasoning_blocks, *calls]}, {"role": "user", "content": outputs}]


_TURN_ENCODERS = {
    "openai-chat": _encode_chat_turn,
    "openai-responses": _encode_responses_turn,
    "anthropic": _encode_anthropic_turn,
    "gemini": _encode_gemini_turn,
    "ollama": _encode_ollama_turn,
    "bedrock-converse": _encode_converse_turn,
}
