"""`Budget.embedding_model`, with a small Model2Vec directory in which translations share a vector."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from conversations import ToolStep, User, build_request_body
from proxies import build_long_chat, run_proxy_process
from safetensors.numpy import save_file
from upstream import Upstream

from windowfit import Budget, InvalidSetting, fit
from windowfit.cli import main

SYNONYMS = [
    ("ferry", "渡轮", "transbordador"),
    ("dog", "狗", "perro"),
    ("garden", "花园"),
    ("bread", "面包"),
    ("violin",),
]
FILLER = "The committee met on a weekday and approved the minutes without any further discussion. "
DOCUMENTS = [
    {"id": word, "text": f"{FILLER.replace('minutes', f'minutes of {index}')}The {word} has permit {index}."}
    for index, word in enumerate(["garden", "bread", "violin", "ferry", "dog"])
]


def write_model(directory, tokenizer_type="Unigram", has_mapping=False):
    words = [word for group in SYNONYMS for word in group]
    rows = np.array([row for row, group in enumerate(SYNONYMS) for _ in group])
    if tokenizer_type == "Unigram":
        vocabulary = [["▁" + word if word.isascii() else word, -1.0] for word in words]
    else:
        vocabulary = {word: index for index, word in enumerate(words)}
    directory.mkdir(exist_ok=True)
    tokenizer = {"model": {"type": tokenizer_type, "vocab": vocabulary, "continuing_subword_prefix": "##"}}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    vectors = np.eye(len(SYNONYMS), dtype=np.float32)
    tensors = {"embeddings": vectors[rows]}
    if has_mapping:
        tensors = {"embeddings": vectors, "mapping": rows, "weights": np.ones(len(words))}
    save_file(tensors, directory / "model.safetensors")
    return directory


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def model_directory(tmp_path):
    return write_model(tmp_path / "model")


def build_request(question):
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": question}]}


def fit_documents(question, embedding_model, **options):
    budget = Budget(max_input=75, embedding_model=embedding_model)
    return fit(build_request(question), budget, documents=DOCUMENTS, **options).request["messages"][-1]["content"]


def test_question_in_another_language_finds_its_document(model_directory):
    assert "ferry has permit 3" not in fit_documents("渡轮在哪里？", None)
    assert "ferry has permit 3" in fit_documents("渡轮在哪里？", model_directory)


@pytest.mark.parametrize(("tokenizer_type", "has_mapping"), [("WordPiece", False), ("Unigram", True)])
def test_model_variants(tmp_path, tokenizer_type, has_mapping):
    directory = write_model(tmp_path / "variant", tokenizer_type, has_mapping)
    assert "dog has permit 4" in fit_documents("¿PERRO?", directory)


@pytest.mark.parametrize("question", ["Which permit has the violin?", "Summarise everything.", "???", "\ud83d 未知"])
def test_literal_or_unknown_question_is_fitted_as_without_a_model(model_directory, question):
    assert fit_documents(question, model_directory) == fit_documents(question, None)


def test_rank_takes_precedence(model_directory):
    prompt = fit_documents("渡轮在哪里？", model_directory, rank=lambda _, texts: ["bread" in text for text in texts])
    assert "bread has permit 1" in prompt


def test_long_document_is_excerpted_by_meaning(model_directory):
    filler = [f"Item {index} was approved without discussion." for index in range(3000)]
    text = " ".join([*filler[:2500], "The ferry leaves at nine.", *filler[2500:]])
    fitted = fit(
        build_request("渡轮几点开？"), Budget(max_input=120, embedding_model=model_directory), documents=[text]
    )
    assert "The ferry leaves at nine." in fitted.request["messages"][-1]["content"]


def test_tool_result_is_excerpted_by_meaning(model_directory):
    filler = [f"Item {index} was approved without discussion." for index in range(300)]
    text = " ".join([*filler[:200], "Item 7 was approved for the ferry.", *filler[200:]])
    request = build_request_body("openai-chat", [User("渡轮几点开？"), ToolStep([text])])
    fitted = fit(request, Budget(max_input=200, embedding_model=model_directory))
    assert "for the ferry" in fitted.request["messages"][-1]["content"]
    assert "for the ferry" not in fit(request, Budget(max_input=200)).request["messages"][-1]["content"]


def test_tools_are_ranked_by_meaning(model_directory):
    tools = [
        {"type": "function", "function": {"name": f"inspect_{word}", "description": f"Inspects the {word} in detail."}}
        for word in ["dog", "bread", "violin", "garden", "ferry"]
    ]

    def select_names(embedding_model):
        fitted = fit(build_request("渡轮") | {"tools": tools}, Budget(max_input=60, embedding_model=embedding_model))
        return [tool["function"]["name"] for tool in fitted.request["tools"]]

    assert "inspect_ferry" not in select_names(None)
    assert "inspect_ferry" in select_names(model_directory)


def test_concurrent_first_use_prepares_one_table(model_directory, cache_directory):
    with ThreadPoolExecutor(4) as executor:
        prompts = set(executor.map(fit_documents, ["渡轮"] * 4, [model_directory] * 4))
    assert len(prompts) == 1
    assert len(list(cache_directory.rglob("vectors.npy"))) == 1


@pytest.mark.parametrize("file_name", ["tokenizer.json", "model.safetensors"])
def test_damaged_or_missing_model_file_is_an_invalid_setting(model_directory, file_name):
    (model_directory / file_name).write_bytes(b"{")
    with pytest.raises(InvalidSetting, match=r"cannot be converted.*Model2Vec"):
        fit_documents("渡轮", model_directory)
    (model_directory / file_name).unlink()
    with pytest.raises(InvalidSetting, match=f"{file_name} cannot be read"):
        fit_documents("渡轮", model_directory)


@pytest.mark.parametrize("value", ["", 3, len])
def test_invalid_value_is_refused(value):
    with pytest.raises(InvalidSetting, match="embedding_model must be"):
        Budget(embedding_model=value)


@pytest.mark.parametrize("file_name", ["vocabulary.marisa", "vectors.npy"])
def test_damaged_table_names_the_directory_to_delete(model_directory, cache_directory, file_name):
    fit_documents("渡轮", model_directory)
    (path,) = cache_directory.rglob(file_name)
    content = path.read_bytes()
    path.unlink()  # This process has the original mapped.
    path.write_bytes(content[:-8])
    command = [sys.executable, "-m", "windowfit.cli", "fit", "--embedding-model", model_directory]
    command += ["--max-input", "75", "--documents", model_directory / "documents.json"]
    command[-1].write_text(json.dumps(DOCUMENTS))
    result = subprocess.run(command, input=json.dumps(build_request("渡轮")), capture_output=True, text=True)
    assert f"Delete {path.parent}" in result.stderr


def test_settings_file_path_is_relative_to_the_file(model_directory, tmp_path):
    (tmp_path / "settings.toml").write_text('max_input = 75\n[models."gpt*"]\nembedding_model = "model"')
    (tmp_path / "documents.json").write_text(json.dumps(DOCUMENTS))
    arguments = ["fit", "--config", f"{tmp_path}/settings.toml", "--documents", f"{tmp_path}/documents.json"]
    assert "ferry has permit 3" in CliRunner().invoke(main, arguments, input=json.dumps(build_request("渡轮"))).stdout


def test_proxy_uses_its_own_model_and_refuses_the_clients(model_directory, tmp_path, cache_directory):
    client_model = write_model(tmp_path / "client")
    options = ["--store", tmp_path / "store.db", "--max-input", 75, "--embedding-model", model_directory]
    with Upstream() as upstream, run_proxy_process("--upstream", upstream.url, *options) as proxy:
        assert list(cache_directory.rglob("vectors.npy")), "the model is prepared before the first request"
        assert proxy.send(build_request("渡轮") | {"windowfit": {"documents": DOCUMENTS}}).status == 200
        assert "ferry has permit 3" in str(upstream.calls[-1].body)
        setting = {"embedding_model": str(client_model)}
        for field in (setting, {"budget": setting}, {"budget": {"models": {"*": setting}}}):
            assert proxy.send(build_request("渡轮") | {"windowfit": field | {"documents": DOCUMENTS}}).status == 400
    assert len(list(cache_directory.rglob("vectors.npy"))) == 1


def test_dropped_message_is_recalled_by_meaning(model_directory):
    messages = build_long_chat(40, "渡轮几点开？")
    messages[11]["content"] += " The ferry leaves at nine."
    request = {"model": "gpt-4o", "messages": messages}
    assert "ferry leaves" not in str(fit(request, Budget(max_input=1200)).request)
    assert "ferry leaves" in str(fit(request, Budget(max_input=1200, embedding_model=model_directory)).request)
