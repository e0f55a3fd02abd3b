"""Encodes a scripted reply in each wire format, for `upstream.py`.

Each builder takes the reply and the request's JSON. It returns the buffered body and the events of the stream.
"""

import json
import struct
from base64 import b64encode
from itertools import count
from zlib import crc32

_CHAT_STOP_REASONS = {"stop": "stop", "length": "length", "tool_call": "tool_calls", "filter": "content_filter"}
_RESPONSES_STOP_REASONS = {"stop": None, "length": "max_output_tokens", "tool_call": None, "filter": "content_filter"}
_ANTHROPIC_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_call": "tool_use", "filter": "refusal"}
_GEMINI_STOP_REASONS = {"stop": "STOP", "length": "MAX_TOKENS", "tool_call": "STOP", "filter": "SAFETY"}
_OLLAMA_STOP_REASONS = {"stop": "stop", "length": "length", "tool_call": "stop", "filter": "stop"}
_CONVERSE_STOP_REASONS = _ANTHROPIC_STOP_REASONS | {"filter": "content_filtered"}
_AWS_STRING_TYPE = 7
_AWS_FRAME_OVERHEAD_BYTES = 16
_ids = count(1)


def _has_complete_call(reply):
    return reply.tool_call is not None and reply.stop == "stop"


def _parse_calls(reply):
    """Return the calls with their arguments as objects, for a format that omits a truncated call."""
    return [(name, json.loads(arguments)) for name, arguments in reply.tool_calls if _has_complete_call(reply)]


def _get_stop_reason(reply, stop_reasons):
    return stop_reasons["tool_call" if _has_complete_call(reply) else reply.stop]


def _build_chat_reply(reply, request):
    envelope = {"id": f"chatcmpl-{next(_ids)}", "created": 1, "model": request.get("model", "scripted")}
    finish_reason = _get_stop_reason(reply, _CHAT_STOP_REASONS)
    usage = {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }
    message = {"role": "assistant", "content": reply.text}
    deltas = [{"role": "assistant", "content": ""}]
    deltas += [{"reasoning_content": text} for text in reply.split_text(reply.reasoning)]
    deltas += [{"content": text} for text in reply.split_text(reply.text)]
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    for index, (name, arguments_text) in enumerate(reply.tool_calls):
        call = {"id": f"call_{next(_ids)}", "type": "function"}
        function = {"name": name, "arguments": arguments_text}
        message.setdefault("tool_calls", []).append(call | {"function": function})
        deltas.append({"tool_calls": [call | {"index": index, "function": function | {"arguments": ""}}]})
        for text in reply.split_text(arguments_text):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": text}}]})
    chunk = envelope | {"object": "chat.completion.chunk"}
    events = [chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}]})
    if (request.get("stream_options") or {}).get("include_usage"):
        events.append(chunk | {"choices": [], "usage": usage})
    choice = {"index": 0, "message": message, "finish_reason": finish_reason}
    return envelope | {"object": "chat.completion", "choices": [choice], "usage": usage}, events


def _build_responses_reply(reply, request):
    incomplete_reason = _get_stop_reason(reply, _RESPONSES_STOP_REASONS)
    status = "incomplete" if incomplete_reason else "completed"
    start = {"id": f"resp_{next(_ids)}", "object": "response", "created_at": 1, "model": request.get("model")}
    start |= {"status": "in_progress", "output": [], "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    output = []
    events = [("created", {"response": start}), ("in_progress", {"response": start})]

    def add_item(item, initial_fields, item_events):
        position = {"output_index": len(output)}
        events.append(("output_item.added", position | {"item": item | initial_fields}))
        events.extend((name, position | {"item_id": item["id"]} | fields) for name, fields in item_events)
        events.append(("output_item.done", position | {"item": item}))
        output.append(item)

    if reply.reasoning:
        summary = [{"type": "summary_text", "text": reply.reasoning}]
        add_item({"type": "reasoning", "id": f"rs_{next(_ids)}", "summary": summary}, {"summary": []}, [])
    if reply.text:
        part = {"type": "output_text", "text": reply.text, "annotations": []}
        position = {"content_index": 0}
        item_events = [
            ("content_part.added", position | {"part": part | {"text": ""}}),
            *(
                ("output_text.delta", position | {"delta": text, "logprobs": []})
                for text in reply.split_text(reply.text)
            ),
            ("output_text.done", position | {"text": reply.text, "logprobs": []}),
            ("content_part.done", position | {"part": part}),
        ]
        item = {"type": "message", "id": f"msg_{next(_ids)}", "role": "assistant", "content": [part]}
        add_item(item | {"status": status}, {"content": [], "status": "in_progress"}, item_events)
    for name, arguments_text in reply.tool_calls:
        function = {"name": name, "arguments": arguments_text}
        item_events = [
            *(("function_call_arguments.delta", {"delta": text}) for text in reply.split_text(arguments_text)),
            ("function_call_arguments.done", function),
        ]
        item = {"type": "function_call", "id": f"fc_{next(_ids)}", "call_id": f"call_{next(_ids)}"}
        add_item(item | function | {"status": status}, {"arguments": "", "status": "in_progress"}, item_events)
    usage = {
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "input_tokens_details": {"cached_tokens": reply.cached_tokens},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    body = start | {"status": status, "output": output, "usage": usage}
    body["incomplete_details"] = {"reason": incomplete_reason} if incomplete_reason else None
    events.append((status, {"response": body}))
    return body, [
        {"type": f"response.{name}", "sequence_number": index} | fields for index, (name, fields) in enumerate(events)
    ]


def _build_anthropic_reply(reply, request):
    input_usage = {
        "input_tokens": reply.input_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
    }
    output_usage = {"output_tokens": reply.output_tokens}
    start = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "content": [], "stop_reason": None}
    start |= {"model": request.get("model", "scripted"), "stop_sequence": None}
    start["usage"] = input_usage | {"output_tokens": 1}
    content = []
    events = [{"type": "message_start", "message": start}]

    def add_block(block, initial_fields, deltas):
        position = {"index": len(content)}
        events.append({"type": "content_block_start", "content_block": block | initial_fields} | position)
        events.extend({"type": "content_block_delta", "delta": delta} | position for delta in deltas)
        events.append({"type": "content_block_stop"} | position)
        content.append(block)

    if reply.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": text} for text in reply.split_text(reply.reasoning)]
        deltas.append({"type": "signature_delta", "signature": reply.signature})
        add_block(
            {"type": "thinking", "thinking": reply.reasoning, "signature": reply.signature}, {"thinking": ""}, deltas
        )
    if reply.text:
        deltas = [{"type": "text_delta", "text": text} for text in reply.split_text(reply.text)]
        add_block({"type": "text", "text": reply.text}, {"text": ""}, deltas)
    for name, arguments_text in reply.tool_calls:
        arguments = json.loads(arguments_text) if _has_complete_call(reply) else {}
        block = {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": arguments}
        deltas = [{"type": "input_json_delta", "partial_json": text} for text in reply.split_text(arguments_text)]
        add_block(block, {"input": {}}, deltas)
    stop_fields = {"stop_reason": _get_stop_reason(reply, _ANTHROPIC_STOP_REASONS), "stop_sequence": None}
    events += [{"type": "message_delta", "delta": stop_fields, "usage": output_usage}, {"type": "message_stop"}]
    return start | stop_fields | {"content": content, "usage": input_usage | output_usage}, events


def _build_gemini_reply(reply, request):
    envelope = {"modelVersion": "scripted", "responseId": f"r{next(_ids)}"}
    usage = {
        "promptTokenCount": reply.input_tokens,
        "candidatesTokenCount": reply.output_tokens,
        "totalTokenCount": reply.input_tokens + reply.output_tokens,
    }
    if reply.cached_tokens:
        usage["cachedContentTokenCount"] = reply.cached_tokens

    def build_response(parts, is_last):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        response = envelope | {"candidates": [candidate]}
        if is_last:
            candidate["finishReason"] = _get_stop_reason(reply, _GEMINI_STOP_REASONS)
            response["usageMetadata"] = usage
        return response

    thought_parts = [{"text": reply.reasoning, "thought": True}] if reply.reasoning else []
    text_parts = [{"text": reply.text}] if reply.text else []
    call_parts = [{"functionCall": {"name": name, "args": arguments}} for name, arguments in _parse_calls(reply)]
    if call_parts and reply.reasoning:
        call_parts[0]["thoughtSignature"] = reply.signature
    streamed_parts = [*thought_parts, *({"text": text} for text in reply.split_text(reply.text)), *call_parts]
    events = [build_response([part], is_last=False) for part in streamed_parts[:-1]]
    events.append(build_response(streamed_parts[-1:], is_last=True))
    return build_response(thought_parts + text_parts + call_parts, is_last=True), events


def _build_ollama_reply(reply, request):
    envelope = {"model": request.get("model", "scripted"), "created_at": "2027-01-01T00:00:00Z"}
    end = {"done": True, "done_reason": _get_stop_reason(reply, _OLLAMA_STOP_REASONS)}
    end |= {"prompt_eval_count": reply.input_tokens, "eval_count": reply.output_tokens}

    def build_response(message_fields, end_fields):
        return envelope | {"message": {"role": "assistant", "content": "", **message_fields}} | end_fields

    message = {"content": reply.text} | ({"thinking": reply.reasoning} if reply.reasoning else {})
    deltas = [{"thinking": text} for text in reply.split_text(reply.reasoning)]
    deltas += [{"content": text} for text in reply.split_text(reply.text)]
    if calls := _parse_calls(reply):
        message["tool_calls"] = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        deltas.append({"tool_calls": message["tool_calls"]})
    events = [build_response(delta, {"done": False}) for delta in deltas]
    return build_response(message, end), [*events, build_response({}, end)]


def _build_converse_reply(reply, request):
    content = []
    events = [{"messageStart": {"role": "assistant"}}]

    def add_block(block, deltas, start=None):
        position = {"contentBlockIndex": len(content)}
        if start:
            events.append({"contentBlockStart": position | {"start": start}})
        events.extend({"contentBlockDelta": position | {"delta": delta}} for delta in deltas)
        events.append({"contentBlockStop": position})
        content.append(block)

    if reply.reasoning:
        deltas = [{"reasoningContent": {"text": text}} for text in reply.split_text(reply.reasoning)]
        deltas.append({"reasoningContent": {"signature": reply.signature}})
        add_block(
            {"reasoningContent": {"reasoningText": {"text": reply.reasoning, "signature": reply.signature}}}, deltas
        )
    if reply.text:
        add_block({"text": reply.text}, [{"text": text} for text in reply.split_text(reply.text)])
    for name, arguments_text in reply.tool_calls:
        arguments = json.loads(arguments_text) if _has_complete_call(reply) else {}
        call = {"toolUseId": f"tooluse_{next(_ids)}", "name": name}
        deltas = [{"toolUse": {"input": text}} for text in reply.split_text(arguments_text)]
        add_block({"toolUse": call | {"input": arguments}}, deltas, start={"toolUse": call})
    usage = {
        "inputTokens": reply.input_tokens - reply.cached_tokens,
        "cacheReadInputTokens": reply.cached_tokens,
        "outputTokens": reply.output_tokens,
        "totalTokens": reply.input_tokens + reply.output_tokens,
    }
    stop_fields = {"stopReason": _get_stop_reason(reply, _CONVERSE_STOP_REASONS)}
    metadata = {"usage": usage, "metrics": {"latencyMs": 1}}
    events += [{"messageStop": stop_fields}, {"metadata": metadata}]
    return {"output": {"message": {"role": "assistant", "content": content}}} | stop_fields | metadata, events


def encode_aws_frame(event, message_type="event"):
    """Return the frame of ConverseStream for `event`, whose only key is its type."""
    [(event_type, payload)] = event.items()
    headers = {f":{message_type}-type": event_type, ":content-type": "application/json", ":message-type": message_type}
    header_bytes = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), _AWS_STRING_TYPE, len(value)) + value.encode()
        for name, value in headers.items()
    )
    content = header_bytes + json.dumps(payload).encode()
    frame = struct.pack(">II", len(content) + _AWS_FRAME_OVERHEAD_BYTES, len(header_bytes))
    frame += struct.pack(">I", crc32(frame)) + content
    return frame + struct.pack(">I", crc32(frame))


def encode_chunk_frame(event_json):
    """Return the frame in which InvokeModelWithResponseStream carries a provider's own event."""
    return encode_aws_frame({"chunk": {"bytes": b64encode(event_json.encode()).decode()}})


REPLY_BUILDERS = {
    "openai-chat": _build_chat_reply,
    "openai-responses": _build_responses_reply,
    "anthropic": _build_anthropic_reply,
    "gemini": _build_gemini_reply,
    "ollama": _build_ollama_reply,
    "bedrock-converse": _build_converse_reply,
}
