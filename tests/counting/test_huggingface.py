import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from windowfit.counting.huggingface import load_tokenizer
from windowfit.errors import InvalidSetting, MissingExtra
from windowfit.messages import Media, Message, Prompt, Reasoning, Tool, ToolCall, ToolResult

pytest.importorskip("tokenizers")

CHAT_TEMPLATE = """\
{{ bos_token }}{% if tools %}<|turn|>tools {{ tools | tojson }}<|end|>{% endif %}
{% for message in messages %}
<|turn|>{{ message.role }} {{ message.reasoning_content }}{% generation %}{{ message.content }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}
    {% if message.role == "tool" %} from {{ message.name }}{% endif %}
<|end|>{% endfor %}
{% if add_generation_prompt %}<|turn|>assistant{% endif %}"""
ECHO_TEMPLATE = "{# <|turn|> <|end|> <l> <r> <w> <n> <a> [x] #}{{ messages[0].content }}"


def build_added_token(content, **flags):
    return (
        {"content": content, "special": True}
        | dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
        | flags
    )


def write_model(directory, template=CHAT_TEMPLATE, config=None, tokens=(), **fields):
    """Write a byte-pair tokenizer with one token per character, apart from a few merges. Return `directory`."""
    merges = [["a", "a"], ["▁", "a"], ["▁", "▁"], [">", "<"]]
    pieces = ["<unk>", "▁", "\n", *map(chr, range(32, 127)), *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    added_tokens = [build_added_token("<s>"), build_added_token("<|turn|>"), build_added_token("<|end|>"), *tokens]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": len(pieces) + index, **token} for index, token in enumerate(added_tokens)],
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary, "merges": merges},
    }
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer | fields))
    (directory / "tokenizer_config.json").write_text(json.dumps({"bos_token": {"content": "<s>"}, **(config or {})}))
    if template:
        (directory / "chat_template.jinja").write_text(template)
    return directory


def build_prompt(text="hi", **fields):
    return Prompt("openai-chat", [Message("user", (text,))], **fields)


SCHEMA = {"type": "object"}
TOOL = Tool("find", "Café", SCHEMA, {"name": "find", "input_schema": SCHEMA})
CALL = ToolCall("c1", "find", '{"q":1}')
QUESTION = Message("user", ("hi", Media("image", b"")))
TOOL_RESULT = Message("tool", (ToolResult("c1", None, ("found",)),))
REPLY = Message("assistant", (Reasoning("hm"), "wait", CALL))


@pytest.mark.parametrize(
    ("api", "instructions", "messages"),
    [
        ("openai-chat", (), [Message("system", ("Be brief",)), QUESTION, REPLY, TOOL_RESULT]),
        ("anthropic", ("Be brief",), [QUESTION, REPLY, TOOL_RESULT]),
        (
            "openai-responses",
            ("Be brief",),
            [QUESTION, *(Message("assistant", (part,)) for part in REPLY.parts), TOOL_RESULT],
        ),
        (
            "gemini",
            ("Be brief",),
            [
                QUESTION,
                Message("assistant", (Reasoning("hm"), "wait", ToolCall(None, "find", '{"q":1}'))),
                Message("tool", (ToolResult(None, "find", ("found",)),)),
            ],
        ),
    ],
)
def test_each_format_has_the_same_rendering(tmp_path, api, instructions, messages):
    tokenizer = load_tokenizer(write_model(tmp_path))
    expected_rendering = (
        '<s><|turn|>tools [{"type": "function", "function": '
        '{"name": "find", "description": "Café", "parameters": {"type": "object"}}}]<|end|>'
        "<|turn|>system Be brief<|end|><|turn|>user hi<|end|>"
        '<|turn|>assistant hmwait{"name": "find", "arguments": {"q": 1}}<|end|>'
        "<|turn|>tool found from find<|end|><|turn|>assistant"
    )
    assert tokenizer.count_prompt(Prompt(api, messages, instructions, (TOOL,))) == tokenizer.count_text(
        expected_rendering
    )


def test_text_after_a_result_is_a_user_turn(tmp_path):
    tokenizer = load_tokenizer(write_model(tmp_path, "{% for m in messages %}{{ m.role }}{{ m.content }}{% endfor %}"))
    prompt = Prompt("anthropic", [Message("user", (*TOOL_RESULT.parts, "go on"))])
    assert tokenizer.count_prompt(prompt) == len("toolfoundusergo on")


def test_truncation_and_padding_settings_are_ignored(tmp_path):
    truncation = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
    tokenizer = load_tokenizer(write_model(tmp_path, truncation=truncation, padding=padding))
    assert [tokenizer.count_text(text) for text in ("", "aaaab", "x" * 50, "<|end|>", "x\ud83d")] == [0, 3, 50, 1, 2]


@pytest.fixture(scope="module", params=["first", "always"])
def overlapping_tokenizer(request, tmp_path_factory):
    tokens = [
        build_added_token("<l>", lstrip=True),
        build_added_token("<r>", rstrip=True),
        build_added_token("<w>", single_word=True),
        build_added_token("<n>", normalized=True),
        *map(build_added_token, ("<a>", "a<a>a", "[x]", "x[", "<|end|>a")),
    ]
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": request.param, "split": False}
    return load_tokenizer(
        write_model(tmp_path_factory.mktemp("model"), ECHO_TEMPLATE, tokens=tokens, pre_tokenizer=metaspace)
    )


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.lists(st.sampled_from([*"a x\n<", "<|turn|>", "<|end|>", "<l>", "<r>", "<w>", "<n>", "<a>", "[x]"])))
def test_sum_of_segments_equals_the_whole_count(overlapping_tokenizer, pieces):
    text = "".join(pieces)
    assert overlapping_tokenizer.count_prompt(build_prompt(text)) == overlapping_tokenizer.count_text(text)


def test_next_turn_tokenises_only_new_text(tmp_path, monkeypatch):
    tokenizer = load_tokenizer(write_model(tmp_path))
    history = [Message("user", (f"turn {index}",)) for index in range(50)]
    history_tokens = tokenizer.count_prompt(Prompt("openai-chat", history))
    encoded_texts = []

    def record_and_count(text):
        encoded_texts.append(text)
        return tokenizer._count_uncached(text)

    monkeypatch.setattr(tokenizer._text_counts, "_compute", record_and_count)
    assert tokenizer.count_prompt(Prompt("openai-chat", [*history, Message("user", ("new",))])) == history_tokens + 10
    assert encoded_texts == ["<|turn|>user new"]


def test_template_is_read_from_the_configuration(tmp_path):
    assert (
        load_tokenizer(write_model(tmp_path, None, {"chat_template": "xyz"}) / "tokenizer.json").count_prompt(
            build_prompt()
        )
        == 3
    )


def test_tool_use_template_is_selected_for_tools(tmp_path):
    templates = [{"name": "default", "template": "x"}, {"name": "tool_use", "template": "xy"}]
    tokenizer = load_tokenizer(write_model(tmp_path, None, {"chat_template": templates}))
    assert (tokenizer.count_prompt(build_prompt()), tokenizer.count_prompt(build_prompt(tools=(TOOL,)))) == (1, 2)


def test_template_with_typed_content_gets_parts(tmp_path):
    template = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert load_tokenizer(write_model(tmp_path, template)).count_prompt(build_prompt("hello")) == 5


@pytest.mark.parametrize("expression", ["call.function.arguments", "'' + call.function.arguments"])
def test_template_with_text_arguments_gets_json_text(tmp_path, expression):
    template = "{% for m in messages %}{% for call in m.tool_calls %}{{ " + expression + " }}{% endfor %}{% endfor %}"
    assert load_tokenizer(write_model(tmp_path, template)).count_prompt(Prompt("anthropic", [QUESTION, REPLY])) == len(
        CALL.arguments
    )


def test_template_date_is_fixed(tmp_path):
    template = "{{ 'x' * strftime_now('%j') | int }}"
    assert load_tokenizer(write_model(tmp_path, template)).count_prompt(build_prompt()) == 273


@pytest.mark.parametrize(
    "template",
    [None, "{{ raise_exception('Roles must alternate') }}", "{{ messages.pop() }}", "{{ ''.__class__.__mro__ }}"],
)
def test_missing_rejecting_or_unsafe_template_gives_none(tmp_path, template):
    assert load_tokenizer(write_model(tmp_path, template)).count_prompt(build_prompt()) is None


def test_bom_and_crlf_do_not_change_the_count(tmp_path_factory):
    unix_directory, windows_directory = (write_model(tmp_path_factory.mktemp("model")) for _ in range(2))
    for file in windows_directory.iterdir():
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert (
        load_tokenizer(windows_directory).count_prompt(build_prompt())
        == load_tokenizer(unix_directory).count_prompt(build_prompt())
        == 20
    )


def test_tokenizer_is_loaded_once(tmp_path):
    assert load_tokenizer(write_model(tmp_path)) is load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("tokenizer.json", "{}", "tokenizer.json cannot be read"),
        ("tokenizer_config.json", "[", "tokenizer_config.json cannot be read"),
        ("chat_template.jinja", "\n{% for %}", "syntax error in line 2"),
    ],
)
def test_invalid_file_is_named_in_the_error(tmp_path, file, content, message):
    (write_model(tmp_path) / file).write_text(content)
    with pytest.raises(InvalidSetting, match=message):
        load_tokenizer(tmp_path)


def test_missing_path_is_named_in_the_error(tmp_path):
    with pytest.raises(InvalidSetting, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    with pytest.raises(InvalidSetting, match=r"no tokenizer at .*modle"):
        load_tokenizer(str(tmp_path / "modle"))


def test_failed_download_is_named_in_the_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InvalidSetting, match=r"'owner/modle' is not a directory.*spelling"):
        load_tokenizer("owner/modle")


def test_missing_extra_is_named_in_the_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(MissingExtra, match="`hf`"):
        load_tokenizer(write_model(tmp_path))
