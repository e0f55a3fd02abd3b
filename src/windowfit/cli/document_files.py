"""Reads documents from files and directories."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from windowfit.cli.errors import add_error_location
from windowfit.cli.files import JSON_SUFFIXES, STDIO_PATH, get_display_name, read_bytes, read_json_list
from windowfit.cli.options import decode_argument
from windowfit.cli.terminal import print_warning
from windowfit.cli.text_extraction import CONVERTED_SUFFIXES, extract_text
from windowfit.errors import InvalidInput

_DOCUMENT_SUFFIXES = (".txt", ".md", ".rst", ".csv", ".tsv", *CONVERTED_SUFFIXES)
_HIDDEN_PREFIXES = (".", "~$")
"""Word keeps a hidden lock file, `~$NAME.docx`, beside each open document."""
_MAX_LISTED_ERRORS = 10


def read_documents(path: str, *, can_skip_files: bool = False) -> list[Any]:
    """Return the documents in `path`.

    A JSON file or standard input contains a list of documents. Any other file is one document, whose id is the file's
    name. A directory is searched recursively, except for hidden entries. A file in it that cannot be read raises
    `InvalidInput`, or is named in a warning if `can_skip_files` is true.
    """
    if Path(path).is_dir():
        return _read_directory(Path(path), can_skip_files)
    if path == STDIO_PATH or path.lower().endswith(JSON_SUFFIXES):
        return _read_document_list(path)
    return [read_text_document(path, Path(path).name)]


def read_text_document(path: str, document_id: str) -> dict[str, str]:
    """Return the text of `path` as a document."""
    return {"text": extract_text(read_bytes(path), get_display_name(path)), "id": decode_argument(document_id)}


def _read_directory(directory: Path, can_skip_files: bool) -> list[dict[str, str]]:
    documents = []
    errors: list[str] = []
    for path in sorted(_iter_visible_files(directory, errors)):
        try:
            _validate_file_type(path)
            documents.append(read_text_document(str(path), path.relative_to(directory).as_posix()))
        except InvalidInput as error:
            errors.append(str(error))
    if not documents and not errors:
        raise InvalidInput(f"The directory {directory} contains no {', '.join(_DOCUMENT_SUFFIXES)} file.")
    if errors and not (can_skip_files and documents):
        raise InvalidInput(
            f"{len(errors):,} of the files in {directory} cannot be read. Fix or move them, or pass the others by "
            f"name. {' '.join(errors[:_MAX_LISTED_ERRORS])}"
        )
    for message in errors:
        print_warning(f"Skipped: {message}")
    return documents


def _iter_visible_files(directory: Path, errors: list[str]) -> Iterator[Path]:
    """Yield the entries under `directory` that are not directories. Append to `errors` if one cannot be listed."""

    def record_error(error: OSError) -> None:
        errors.append(f"{error.filename} cannot be listed ({error.strerror}).")

    for parent, directory_names, file_names in directory.walk(on_error=record_error):
        directory_names[:] = [name for name in directory_names if not name.startswith(_HIDDEN_PREFIXES)]
        yield from (parent / name for name in file_names if not name.startswith(_HIDDEN_PREFIXES))


def _validate_file_type(path: Path) -> None:
    if not path.is_file():
        raise InvalidInput(f"{path} is not a regular file. To read a linked directory, pass it by name.")
    if path.suffix.lower() not in _DOCUMENT_SUFFIXES:
        raise InvalidInput(f"{path} is not a supported type. To read it as text, pass it by name.")


def _read_document_list(path: str) -> list[Any]:
    from windowfit.documents import parse_documents

    documents = read_json_list(path)
    with add_error_location(get_display_name(path)):
        parse_documents(documents)  # Validate here, so that an error names the file.
    if not documents:  # This can be a valid search result or a failed export, so it is only a warning.
        print_warning(f"{get_display_name(path)} contains no document.")
    return documents
