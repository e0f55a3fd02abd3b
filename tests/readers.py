"""Scripted models for staged calls, and a function that calls them through each format's official SDK."""

import re
from uuid import uuid4

import anthropic
import ollama
import openai
from calls.sdks import OLLAMA_WINDOW, create_bedrock_client
from conversations import MODELS, User, build_request_body
from google import genai
from providers import join_scalars

from windowfit import wrap

_FACT_PATTERN = re.compile(r"SECRET-\d+")
_OUTPUT_TOKENS = 200


def get_prompt_text(request):
    """Return all the text of a recorded request."""
    return join_scalars(request.json)


def is_final(request):
    """Return whether `request` asks for the answer, as opposed to notes on one chunk."""
    return "Another assistant will answer" not in get_prompt_text(request)


def reply_with_notes(request, padding=""):
    """Return a reply that repeats the facts in `request` and nothing else. Notes end with `padding`."""
    facts = " ".join(dict.fromkeys(_FACT_PATTERN.findall(get_prompt_text(request))))
    return f"Answer: {facts}" if is_final(request) else f"Noted: {facts or 'nothing'}. {padding}"


def reply_with_section(request, outline="1. Tides\n2. Ropes\n3. Boats"):
    """Return the section that `request` asks for, or else `outline`."""
    match = re.search(r'Write only the section "(?P<title>.*?)"', get_prompt_text(request))
    return f"All about {match['title']}." if match else outline


def _create_client(api, url):
    if api == "gemini":
        return genai.Client(api_key="made-up", http_options={"base_url": url})
    if api == "ollama":
        return ollama.Client(url)
    if api == "bedrock-converse":
        return create_bedrock_client(url)
    if api == "anthropic":
        return anthropic.Anthropic(base_url=url, api_key="made-up", max_retries=0)
    return openai.OpenAI(base_url=url + "/v1", api_key="made-up", max_retries=0)


def _send_converse_question(client, text, stream):
    request = build_request_body("bedrock-converse", [User(text)], system="", limit=_OUTPUT_TOKENS)
    if stream:
        events = client.converse_stream(**request)["stream"]
        return "".join(event["contentBlockDelta"]["delta"]["text"] for event in events if "contentBlockDelta" in event)
    return "".join(block["text"] for block in client.converse(**request)["output"]["message"]["content"])


def create_question_sender(api, server, budget, **settings):
    """Return a function that sends a question to `server` through a wrapped client and returns the reply's text.

    Each such function has a new tenant, so it reuses no stored notes. The client is closed with `server`.
    """
    client = wrap(server.register_client(_create_client(api, server.url)), budget, tenant=uuid4().hex, **settings)
    model = MODELS[api]

    def send_question(text, stream=False):
        messages = [{"role": "user", "content": text}]
        if api == "gemini":
            arguments = {"model": model, "contents": text, "config": {"max_output_tokens": _OUTPUT_TOKENS}}
            if stream:
                return "".join(chunk.text or "" for chunk in client.models.generate_content_stream(**arguments))
            return client.models.generate_content(**arguments).text or ""
        if api == "ollama":
            options = {"num_ctx": OLLAMA_WINDOW, "num_predict": _OUTPUT_TOKENS}
            reply = client.chat(model, messages, options=options, stream=stream)
            return "".join(event.message.content for event in (reply if stream else [reply]))
        if api == "bedrock-converse":
            return _send_converse_question(client, text, stream)
        if api == "anthropic":
            reply = client.messages.create(model=model, messages=messages, max_tokens=_OUTPUT_TOKENS, stream=stream)
            if stream:
                return "".join(event.delta.text for event in reply if event.type == "content_block_delta")
            return "".join(block.text for block in reply.content)
        if api == "openai-responses":
            reply = client.responses.create(model=model, input=text, max_output_tokens=_OUTPUT_TOKENS, stream=stream)
            return (list(reply)[-1].response if stream else reply).output_text
        reply = client.chat.completions.create(model=model, messages=messages, max_tokens=_OUTPUT_TOKENS, stream=stream)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
        return reply.choices[0].message.content

    return send_question
