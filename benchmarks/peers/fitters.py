"""An adapter for each library, configured as its documentation recommends. A constructor imports its library."""

import asyncio
import logging
import os
import tempfile
from abc import ABC, abstractmethod
from functools import cache, partial
from itertools import takewhile

from peers.messages import MODEL, FunctionCall, build_message, count_messages, count_tokens, get_tool_calls
from peers.sliding_window import apply_sliding_window

# For libraries that compact a stored history: the fraction of the budget that triggers it, and the fraction kept.
TRIGGER_RATIO = 0.8
TARGET_RATIO = 0.5
FAKE_SUMMARY = "The conversation so far covered several matters, which a real model would list here. " * 10
HEADROOM_OFFLINE_VARIABLES = {
    "HEADROOM_OFFLINE": "1",
    "HEADROOM_TELEMETRY": "off",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


class Fitter(ABC):
    """The interface of an adapter. A history is a list of messages in the library's own type."""

    is_stateful = False
    """Whether the trimmed history replaces the stored one."""
    needs_tiktoken_encodings = True
    summarizer_tokens = 0
    """The total tokens sent to a summariser."""
    import_ms = 0
    """The CPU time of the constructor."""

    def import_messages(self, messages):
        """Convert Chat Completions messages to a history. This is not timed."""
        return messages

    def export_messages(self, history):
        """Convert a history to Chat Completions messages. This is not timed."""
        return history

    @abstractmethod
    def count_request(self, request):
        """Return the library's token count of a Chat Completions request."""

    @abstractmethod
    def trim_history(self, history, max_tokens):
        """Return `history` as the library fits it into `max_tokens`."""

    def close(self):  # noqa: B027
        """Stop any process that the adapter started."""


class WindowfitFitter(Fitter):
    needs_tiktoken_encodings = False

    def __init__(self):
        from windowfit import Budget, count, fit

        self._budget_class = Budget
        self._count = count
        self._fit = fit

    def count_request(self, request):
        return self._count(request).tokens

    def trim_history(self, history, max_tokens):
        fitted = self._fit({"model": MODEL, "messages": history}, self._budget_class(max_input=max_tokens))
        return fitted.request["messages"]


class SlidingWindowFitter(Fitter):
    """A sliding window with exact counts, optionally over the output of a library that has no budget."""

    def __init__(self, inner_class=None):
        self._inner = inner_class and inner_class()
        self.is_stateful = bool(inner_class and inner_class.is_stateful)

    def count_request(self, request):
        return count_messages(request["messages"], count_tokens)

    def trim_history(self, history, max_tokens):
        if self._inner:
            history = self._inner.trim_history(self._inner.import_messages(history), max_tokens)
            history = self._inner.export_messages(history)
        return apply_sliding_window(history, max_tokens)


class HeadroomFitter(Fitter):
    """Uses `compress` with its defaults, and freezes the messages of the previous request.

    It has no budget. Its text model, Kompress, is a separate download and is disabled.
    """

    is_stateful = True

    def __init__(self):
        # Its store of original texts is deleted with this directory.
        self._directory = tempfile.TemporaryDirectory()
        os.environ.update(HEADROOM_OFFLINE_VARIABLES, HEADROOM_WORKSPACE_DIR=self._directory.name)
        logging.getLogger("headroom").setLevel(logging.ERROR)
        from headroom import compress
        from headroom.tokenizers import get_tokenizer

        self._compress = partial(compress, model=MODEL, kompress_model="disabled")
        self._get_tokenizer = get_tokenizer
        self._previous_output = []

    def count_request(self, request):
        return self._get_tokenizer(request["model"]).count_messages(request["messages"])

    def trim_history(self, history, max_tokens):
        sent_ids = set(map(id, self._previous_output))
        frozen_messages = list(takewhile(lambda message: id(message) in sent_ids, history))
        result = self._compress(history, model_limit=max_tokens, frozen_message_count=len(frozen_messages))
        self._previous_output = result.messages
        return result.messages


class LiteLLMFitter(Fitter):
    def __init__(self):
        os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
        from litellm import token_counter
        from litellm.utils import trim_messages

        self._count_tokens = token_counter
        self._trim_messages = trim_messages

    def count_request(self, request):
        return self._count_tokens(model=request["model"], messages=request["messages"], tools=request.get("tools"))

    def trim_history(self, history, max_tokens):
        return self._trim_messages(history, MODEL, max_tokens=max_tokens)


class LangChainApproximateFitter(Fitter):
    needs_tiktoken_encodings = False

    def __init__(self):
        from langchain_core.messages import utils

        self._utils = utils
        self._token_counter = "approximate"

    def import_messages(self, messages):
        return self._utils.convert_to_messages({"content": ""} | message for message in messages)

    def export_messages(self, history):
        return self._utils.convert_to_openai_messages(history)

    def count_request(self, request):
        history = self.import_messages(request["messages"])
        return self._utils.count_tokens_approximately(history, tools=request.get("tools"))

    def trim_history(self, history, max_tokens):
        return self._utils.trim_messages(
            history,
            max_tokens=max_tokens,
            token_counter=self._token_counter,
            include_system=True,
            start_on="human",
            end_on=("human", "tool"),
        )


class LangChainExactFitter(LangChainApproximateFitter):
    needs_tiktoken_encodings = True

    def __init__(self):
        from langchain_openai import ChatOpenAI

        super().__init__()
        self._get_model = cache(lambda name: ChatOpenAI(model=name, api_key="unused"))
        self._token_counter = self._get_model(MODEL)

    def count_request(self, request):
        return self._get_model(request["model"]).get_num_tokens_from_messages(self.import_messages(request["messages"]))


class MaskingFitter(LangChainApproximateFitter):
    """Uses LangChain's `ClearToolUsesEdit`, which replaces all but the last 3 tool results with a placeholder.

    It has no budget, only a trigger. As in `ContextEditingMiddleware`, the stored history is not changed.
    """

    def __init__(self):
        from langchain.agents.middleware import ClearToolUsesEdit

        super().__init__()
        self._edit_class = ClearToolUsesEdit

    def trim_history(self, history, max_tokens):
        edit = self._edit_class(trigger=int(max_tokens * TRIGGER_RATIO))
        edit.apply(history, count_tokens=self._utils.count_tokens_approximately)
        return history


class LangChainSummaryFitter(LangChainApproximateFitter):
    """Uses `SummarizationMiddleware`. As in a LangChain agent, the system prompt is not part of its input."""

    is_stateful = True

    def __init__(self):
        from langchain.agents.middleware import SummarizationMiddleware
        from langchain_core.language_models import FakeListChatModel

        super().__init__()
        fitter = self

        class FakeSummarizer(FakeListChatModel):
            def _call(self, messages, *args, **kwargs):
                fitter.summarizer_tokens += sum(len(message.text) // 4 for message in messages)
                return FAKE_SUMMARY

        model = FakeSummarizer(responses=[])

        @cache
        def get_middleware(available_tokens):
            return SummarizationMiddleware(
                model,
                trigger=("tokens", int(available_tokens * TRIGGER_RATIO)),
                keep=("tokens", int(available_tokens * TARGET_RATIO)),
            )

        self._get_middleware = get_middleware

    def trim_history(self, history, max_tokens):
        system_messages = [message for message in history[:1] if message.type == "system"]
        middleware = self._get_middleware(max_tokens - self._utils.count_tokens_approximately(system_messages))
        update = middleware.before_model({"messages": history[len(system_messages) :]}, None)
        if not update:
            return history
        _remove_all_marker, *messages = update["messages"]
        return [*system_messages, *messages]


class PydanticAIFitter(Fitter):
    """Uses `SlidingWindowCompaction`. An agent triggers it by the last billed usage; here the library's count does."""

    is_stateful = True

    def __init__(self):
        from pydantic_ai import messages
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider
        from pydantic_ai_harness import compaction

        self._types = messages
        self._compaction = compaction
        self._runner = asyncio.Runner()
        self._model = OpenAIChatModel(MODEL, provider=OpenAIProvider(api_key="unused"))

    def import_messages(self, messages):
        types = self._types
        history = []
        tool_names = {}
        for message in messages:
            role = message["role"]
            text = message.get("content") or ""
            if role == "assistant":
                parts = [types.TextPart(text)] if text else []
                for call in get_tool_calls(message):
                    parts.append(types.ToolCallPart(call.name, call.arguments, call.id))
                    tool_names[call.id] = call.name
                history.append(types.ModelResponse(parts))
            elif role == "tool":
                call_id = message["tool_call_id"]
                part = types.ToolReturnPart(tool_names.get(call_id, "tool"), text, call_id)
                history.append(types.ModelRequest([part]))
            else:
                part_class = types.UserPromptPart if role == "user" else types.SystemPromptPart
                history.append(types.ModelRequest([part_class(text)]))
        return history

    def export_messages(self, history):
        from pydantic_ai.models import ModelRequestParameters

        prepared_history = self._model.prepare_messages(history)
        return self._runner.run(self._model._map_messages(prepared_history, ModelRequestParameters()))

    def count_request(self, request):
        return self._count_history(self.import_messages(request["messages"]))

    def trim_history(self, history, max_tokens):
        has_system_prompt = history[0].parts[0].part_kind == "system-prompt"
        system_tokens = self._count_history(history[:1]) if has_system_prompt else 0
        available_tokens = max_tokens - system_tokens
        if self._count_history(history) - system_tokens <= available_tokens * TRIGGER_RATIO:
            return history
        strategy = self._compaction.SlidingWindowCompaction(
            keep_tokens=int(available_tokens * TARGET_RATIO), tokenizer=count_tokens
        )
        return self._runner.run(self._compaction.compact_now(strategy, history, model=self._model))

    def _count_history(self, history):
        return self._compaction.estimate_token_count(history, count_tokens)


class AgentFrameworkFitter(Fitter):
    """Uses `TruncationStrategy`. It annotates the stored messages with their counts, so each is counted once."""

    is_stateful = True
    count_tokens = staticmethod(count_tokens)  # The library's tokenizer protocol.

    def __init__(self):
        import agent_framework

        # The package imports each name on first use. These belong in the import time.
        from agent_framework import Message, TruncationStrategy  # noqa: F401

        self._framework = agent_framework
        self._runner = asyncio.Runner()

    def import_messages(self, messages):
        return list(map(self._import_message, messages))

    def export_messages(self, history):
        return list(map(self._export_message, history))

    def count_request(self, request):
        history = self.import_messages(request["messages"])
        self._framework.annotate_message_groups(history, tokenizer=self)
        return self._framework.included_token_count(history)

    def trim_history(self, history, max_tokens):
        strategy = self._framework.TruncationStrategy(
            max_n=max_tokens, compact_to=int(max_tokens * TRIGGER_RATIO), tokenizer=self
        )
        return self._runner.run(self._framework.apply_compaction(history, strategy=strategy, tokenizer=self))

    def _import_message(self, message):
        content_class = self._framework.Content
        text = message.get("content") or ""
        if message["role"] == "tool":
            parts = [content_class.from_function_result(message["tool_call_id"], result=text)]
        else:
            parts = [content_class.from_text(text)] if text else []
            for call in get_tool_calls(message):
                parts.append(content_class.from_function_call(call.id, call.name, arguments=call.arguments))
        return self._framework.Message(message["role"], parts)

    def _export_message(self, message):
        if message.role == "tool":
            part = message.contents[0]
            return build_message("tool", part.result) | {"tool_call_id": part.call_id}
        calls = [
            FunctionCall(part.call_id, part.name, part.arguments)
            for part in message.contents
            if part.type == "function_call"
        ]
        return build_message(message.role, message.text, calls)
