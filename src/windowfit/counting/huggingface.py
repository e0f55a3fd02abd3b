"""Loads the Hugging Face tokenizer and chat templates of an open model, which give exact counts."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from operator import add
from pathlib import Path
from typing import Any

from windowfit.cache import MemoizingCache
from windowfit.counting.chat_template import ChatTemplate
from windowfit.errors import InvalidSetting, MissingExtra
from windowfit.messages import Prompt

_MAX_LOADED_TOKENIZERS = 8
_REPOSITORY_ID = re.compile(r"\w[\w.-]*/[\w.-]+(?<!\.json)")
# A later file overrides an earlier one, and a template file overrides all of them.
_CONFIG_FILE_NAMES = ("special_tokens_map.json", "chat_template.json", "tokenizer_config.json")
_TEMPLATE_FILE_NAMES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_NEVER_MATCHES = "(?!)"


class ChatTokenizer:
    """The tokenizer and the chat templates of one model. Create it with `load_tokenizer`."""

    def __init__(self, tokenizer: Any, template_sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._tokenizer = tokenizer
        self._templates = {name: ChatTemplate(source, special_tokens) for name, source in template_sources.items()}
        template_text = " ".join([*template_sources.values(), *special_tokens.values()])
        self._boundary_pattern = _compile_boundary_pattern(tokenizer.added_tokens.values(), template_text)
        self._text_counts = MemoizingCache(self._count_uncached)

    def count_text(self, text: str) -> int:
        """Return the token count of `text`, without special tokens around it."""
        return self._text_counts[text]

    def count_prompt(self, prompt: Prompt) -> int | None:
        """Return the token count of the rendered `prompt`, without attachments.

        Return None if the model has no template, or if the template rejects `prompt`.
        """
        template = self._templates.get("default")
        if any(not tool.is_deferred for tool in prompt.tools):
            template = self._templates.get("tool_use", template)
        rendered = template.render_prompt(prompt) if template else None
        if rendered is None:
            return None
        # Each segment starts with a boundary token and is cached separately, so a next turn tokenises only new text.
        prefix, *remainder = self._boundary_pattern.split(rendered)
        boundary_tokens = remainder[::2]
        following_texts = remainder[1::2]
        segments = map(add, boundary_tokens, following_texts, strict=True)
        return self._text_counts[prefix] + sum(map(self._text_counts.__getitem__, segments))

    def _count_uncached(self, text: str) -> int:
        if not text.isascii():  # The tokenizer rejects lone surrogates.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return len(self._tokenizer.encode(text, add_special_tokens=False))


def _compile_boundary_pattern(added_tokens: Iterable[Any], template_text: str) -> re.Pattern[str]:
    """Return a pattern for the added tokens in `template_text` before which a text can be split without recounting.

    The tokenizer splits at added tokens before any other step, so the counts of the segments sum to the total. The
    pattern excludes a token whose match depends on the preceding text, or that another added token can overlap.
    """
    added_tokens = list(added_tokens)
    suffixes = {
        token.content[index:]
        for token in added_tokens
        for index, character in enumerate(token.content)
        if index > 0 and character in "<["
    }
    alternatives = [
        re.escape(token.content)
        for token in added_tokens
        if token.content.startswith(("<", "["))
        and token.content in template_text
        and not (token.lstrip or token.single_word or token.normalized)
        and not any(suffix.startswith(token.content) or token.content.startswith(suffix) for suffix in suffixes)
    ]
    return re.compile(f"({'|'.join(sorted(alternatives)) or _NEVER_MATCHES})")


def load_tokenizer(source: str | os.PathLike[str]) -> ChatTokenizer:
    """Return the tokenizer of a model directory, a `tokenizer.json` file or a Hugging Face repository id.

    The most recently used tokenizers stay loaded. Raise `InvalidSetting` if `source` is missing or invalid, and
    `MissingExtra` if the `hf` extra is not installed.
    """
    path = os.path.abspath(os.path.expanduser(source))
    if os.path.exists(path):
        return _load_cached(path, is_repository_id=False)
    if isinstance(source, str) and _REPOSITORY_ID.fullmatch(source):
        return _load_cached(source, is_repository_id=True)
    raise InvalidSetting(
        f"There is no tokenizer at {path}. Set `tokenizer` to a model directory, its tokenizer.json, "
        "or a Hugging Face name such as 'Qwen/Qwen3-8B'."
    )


@functools.lru_cache(maxsize=_MAX_LOADED_TOKENIZERS)
def _load_cached(source: str, is_repository_id: bool) -> ChatTokenizer:
    required_modules = ["tokenizers", "jinja2"]
    if is_repository_id:
        required_modules.append("huggingface_hub")
    if not all(map(find_spec, required_modules)):
        raise MissingExtra.for_feature("hf", "Counting with an open model's tokenizer")
    from jinja2 import TemplateSyntaxError

    path = Path(_download_repository(source) if is_repository_id else source)
    tokenizer_path = path / "tokenizer.json" if path.is_dir() else path
    if not tokenizer_path.exists():
        raise InvalidSetting(f"{source} has no tokenizer.json. Name the original model, not a GGUF copy or an adapter.")
    tokenizer = _parse_file(tokenizer_path, _parse_tokenizer)
    template_sources, special_tokens = _read_templates(tokenizer_path.parent)
    try:
        return ChatTokenizer(tokenizer, template_sources, special_tokens)
    except TemplateSyntaxError as error:
        raise InvalidSetting(
            f"The chat template of {source} has a syntax error in line {error.lineno}: {error}"
        ) from error


def _download_repository(repository_id: str) -> str:
    """Download the tokenizer and template files of `repository_id`, and return their directory."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class DisabledProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    file_names = ["tokenizer.json", *_CONFIG_FILE_NAMES, *_TEMPLATE_FILE_NAMES.values()]
    try:
        return snapshot_download(repository_id, allow_patterns=file_names, tqdm_class=DisabledProgressBar)
    except Exception as error:  # The exception types depend on the version of huggingface_hub and on its HTTP client.
        raise InvalidSetting(
            f"{repository_id!r} is not a directory, and its download from Hugging Face failed "
            f"({type(error).__name__}). Check the spelling and the connection. "
            "For a gated or private model, set HF_TOKEN."
        ) from error


def _read_templates(directory: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return the template sources by name and the special tokens, merged from the files in `directory`."""
    template_sources: dict[str, str] = {}
    special_tokens: dict[str, str] = {}
    for file_name in _CONFIG_FILE_NAMES:
        if (path := directory / file_name).exists():
            config_templates, config_tokens = _parse_file(path, _parse_config)
            template_sources |= config_templates
            special_tokens |= config_tokens
    for template_name, file_name in _TEMPLATE_FILE_NAMES.items():
        if (path := directory / file_name).exists():
            template_sources[template_name] = _parse_file(path, str)
    return template_sources, special_tokens


def _parse_file[T](path: Path, parse: Callable[[str], T]) -> T:
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # JSON of an unexpected shape raises arbitrary exception types.
        raise InvalidSetting(f"{path} cannot be read as a tokenizer file ({error}). Download it again.") from error


def _parse_tokenizer(text: str) -> Any:
    from tokenizers import Tokenizer

    tokenizer: Any = Tokenizer.from_str(text)
    # The file can enable truncation or padding for batches, which would change the count.
    tokenizer.truncation = None
    tokenizer.padding = None
    return tokenizer.compile()


def _parse_config(text: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return the template sources by name and the special tokens, such as `bos_token`, of a configuration file."""
    config = json.loads(text)
    chat_template = config.get("chat_template") or []
    if isinstance(chat_template, str):
        template_sources = {"default": chat_template}
    else:
        template_sources = {entry["name"]: entry["template"] for entry in chat_template}
    special_tokens = {}
    for key, value in config.items():
        token = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(token, str):
            special_tokens[key] = token
    return template_sources, special_tokens
