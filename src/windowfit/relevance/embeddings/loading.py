"""Finds the prepared table of a model. On first use, the model is downloaded and converted."""

import functools
import hashlib
import json
import os
from pathlib import Path

from platformdirs import user_cache_path

from windowfit.errors import InvalidSetting
from windowfit.relevance.embeddings.table import EmbeddingTable

_TABLE_FORMAT_VERSION = 1
_MAX_LOADED_MODELS = 4
_MODEL_FILE_NAMES = ("tokenizer.json", "model.safetensors")
_MODEL_TYPE = "model2vec"
_ADVICE = "Set embedding_model to a Model2Vec model, such as 'minishlab/potion-multilingual-128M', or to its directory."


@functools.lru_cache(maxsize=_MAX_LOADED_MODELS)
def load_table(source: str) -> EmbeddingTable:
    """Return the table of `source`, which is an absolute path or a Hugging Face repository id.

    A model that was prepared before is loaded without the network. Raise `InvalidSetting` if it cannot be loaded.
    """
    table_directory = user_cache_path("windowfit", appauthor=False) / "embeddings" / _compute_table_name(source)
    if not table_directory.exists():
        try:
            _prepare_table(source, table_directory)
        except OSError as error:
            raise InvalidSetting(
                f"embedding_model cannot be prepared in {table_directory.parent} ({error.strerror}). "
                "Make that directory writable, or set XDG_CACHE_HOME."
            ) from error
    try:
        return EmbeddingTable(table_directory)
    except (OSError, ValueError, EOFError, RuntimeError) as error:
        raise InvalidSetting(
            f"The prepared copy of embedding_model is damaged. Delete {table_directory} to prepare it again."
        ) from error


def _compute_table_name(source: str) -> str:
    """Return a directory name that changes with the table format, and with the files of a local model."""
    identity: list[object] = [_TABLE_FORMAT_VERSION, source]
    if os.path.isabs(source):
        for file_name in _MODEL_FILE_NAMES:
            try:
                status = Path(source, file_name).stat()
            except OSError as error:
                raise InvalidSetting(f"{error.filename} cannot be read ({error.strerror}). {_ADVICE}") from None
            identity += status.st_size, status.st_mtime_ns
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()


def _prepare_table(source: str, table_directory: Path) -> None:
    """Create `table_directory` atomically. Other threads and processes that need it wait for the lock."""
    import tempfile

    from filelock import FileLock

    from windowfit.relevance.embeddings.conversion import write_table

    table_directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(table_directory.with_suffix(".lock")):
        if table_directory.exists():
            return
        if os.path.isabs(source):
            tokenizer_path, weights_path = (Path(source, file_name) for file_name in _MODEL_FILE_NAMES)
        else:
            tokenizer_path, weights_path = _download_model(source)
        with tempfile.TemporaryDirectory(dir=table_directory.parent) as temporary_directory:
            output_directory = Path(temporary_directory, "table")
            output_directory.mkdir()
            try:
                write_table(tokenizer_path, weights_path, output_directory)
            except Exception as error:  # Files of an unexpected shape raise arbitrary exception types.
                raise InvalidSetting(f"{source} cannot be converted ({error}). {_ADVICE}") from error
            output_directory.rename(table_directory)


def _download_model(repository_id: str) -> list[Path]:
    """Return the paths of `_MODEL_FILE_NAMES`. The weights of another kind of model are not downloaded."""
    from huggingface_hub import hf_hub_download

    try:
        config = json.loads(Path(hf_hub_download(repository_id, "config.json")).read_bytes())
        model_type = config.get("model_type", _MODEL_TYPE)
        if model_type == _MODEL_TYPE:
            return [Path(hf_hub_download(repository_id, file_name)) for file_name in _MODEL_FILE_NAMES]
    except Exception as error:  # The exception types depend on the version of huggingface_hub and on its HTTP client.
        raise InvalidSetting(
            f"embedding_model {repository_id!r} is not a directory, and its download from Hugging Face failed "
            f"({type(error).__name__}). Check the spelling and the connection. For a private model, set HF_TOKEN."
        ) from error
    raise InvalidSetting(f"{repository_id} is a {model_type} model, which has no static embeddings. {_ADVICE}")
