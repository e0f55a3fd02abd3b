"""Loads a lorebook from JSON, PNG or CHARX through the importer of its format, and saves one as JSON."""

import base64
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from windowfit.cache import MEGABYTE
from windowfit.errors import InvalidInput
from windowfit.lore.book import Book
from windowfit.lore.fields import BOOK_LABEL_CHARS, escape_for_display
from windowfit.lore.importers import agnai, marinara, novelai, risu, sillytavern
from windowfit.lore.importers.common import require_object

_MAX_FILE_BYTES = 256 * MEGABYTE
_MAX_UNZIPPED_CARD_BYTES = 32 * MEGABYTE
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_FIELD_BYTES = 4
"""The size of a chunk's length, of its type and of its CRC."""
_PNG_KEYWORDS = (b"ccv3", b"chara", b"naidata")  # In order of preference.
_ZIP_SIGNATURE = b"PK"
# Other methods decompress a whole block of any size before the size can be checked.
_SUPPORTED_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def load(source: str | os.PathLike[str] | bytes | Mapping[str, Any]) -> Book:
    """Return the book in `source`: a path, the bytes of a file, or parsed JSON.

    `Book.notes` lists the unsupported features that the file uses. Raise `InvalidInput` if `source` is unreadable,
    malformed or too large.
    """
    path = ""
    try:
        if isinstance(source, str | os.PathLike):
            path = os.fspath(source)
            source = _read_file(path)
        document = _parse_content(source) if isinstance(source, bytes) else source
        return _import_document(document, path)
    except InvalidInput as error:
        raise InvalidInput(f"{escape_for_display(path, BOOK_LABEL_CHARS) or 'The lorebook'}: {error}") from None


def save(book: Book, path: str | os.PathLike[str]) -> None:
    """Write `book` to `path` in Marinara's format."""
    text = json.dumps(marinara.to_marinara(book), ensure_ascii=False, indent=2) + "\n"
    Path(path).write_bytes(text.encode(errors="backslashreplace"))  # A lone surrogate becomes its JSON escape.


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"The file cannot be read ({getattr(error, 'strerror', error)}). Check the path.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInput(f"The file is larger than {_MAX_FILE_BYTES // MEGABYTE} MB. Split the book.")
    return content


def _parse_content(content: bytes) -> object:
    """Return the JSON value in `content`, after extracting it from a PNG or CHARX container."""
    if content.startswith(_PNG_SIGNATURE):
        content = _extract_png_card(content)
    elif content.startswith(_ZIP_SIGNATURE) or zipfile.is_zipfile(io.BytesIO(content)):  # A CHARX can follow an image.
        content = _extract_zip_card(content)
    try:
        return json.loads(content)
    except UnicodeDecodeError:
        raise InvalidInput("The file is not UTF-8 JSON, a PNG card or CHARX. If it is JSON, use UTF-8.") from None
    except ValueError as error:
        raise InvalidInput(f"The file is not valid JSON ({error}). Correct it, or export it again.") from None
    except RecursionError:
        raise InvalidInput("The JSON is nested too deeply to be a lorebook.") from None


def _read_png_texts(content: bytes) -> dict[bytes, bytes]:
    """Return the `tEXt` chunks of a PNG, by lower-case keyword."""
    stream = io.BytesIO(content)
    stream.seek(len(_PNG_SIGNATURE))
    texts: dict[bytes, bytes] = {}
    while True:
        length = int.from_bytes(stream.read(_PNG_FIELD_BYTES))
        chunk_type = stream.read(_PNG_FIELD_BYTES)
        if chunk_type == b"IEND":
            return texts
        data = stream.read(length)
        if stream.read(_PNG_FIELD_BYTES) != zlib.crc32(chunk_type + data).to_bytes(_PNG_FIELD_BYTES):
            raise InvalidInput("The PNG is cut off or corrupt. Download or export the card again.")
        if chunk_type == b"tEXt":
            keyword, _, text = data.partition(b"\0")
            texts[keyword.lower()] = text


def _extract_png_card(content: bytes) -> bytes:
    texts = _read_png_texts(content)
    for keyword in _PNG_KEYWORDS:
        if keyword in texts:
            try:
                return base64.b64decode(texts[keyword] + b"==")  # Padding can be missing, and excess is ignored.
            except ValueError:
                raise InvalidInput(f"The PNG's `{keyword.decode()}` chunk is corrupt. Export the card again.") from None
    raise InvalidInput("The PNG contains no card. Chat apps and image editors strip cards, so use the original file.")


def _extract_zip_card(content: bytes) -> bytes:
    card = None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            member = next((info for info in archive.infolist() if info.filename.lower() == "card.json"), None)
            if member and member.compress_type in _SUPPORTED_ZIP_METHODS:
                with archive.open(member) as file:
                    card = file.read(_MAX_UNZIPPED_CARD_BYTES + 1)
    except zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError:
        raise InvalidInput("The zip is cut off, corrupt or encrypted. Download or export the card again.") from None
    if card is None:
        raise InvalidInput("The zip has no stored or deflated `card.json` at its root. Export the card as CHARX.")
    if len(card) > _MAX_UNZIPPED_CARD_BYTES:
        raise InvalidInput(f"`card.json` decompresses to more than {_MAX_UNZIPPED_CARD_BYTES // MEGABYTE} MB.")
    return card


def _import_document(document: object, path: str) -> Book:
    """Detect the format of the parsed JSON `document`, and return the book that its importer builds."""
    if isinstance(document, Mapping):
        document_type = str(document.get("type")).lower()
        spec = str(document.get("spec")).lower()
        if document_type == marinara.DOCUMENT_TYPE:
            return marinara.import_book(document, path)
        if spec == "lorebook_v3":
            return sillytavern.import_book(require_object(document.get("data"), "data"), path)
        if spec in ("chara_card_v2", "chara_card_v3") or "first_mes" in document:  # A V1 card has no `spec`.
            return sillytavern.import_card(document, path)
        if document_type == "risu":
            return risu.import_book(document, path)
        if "lorebookVersion" in document:
            return novelai.import_book(document, path)
        if document.get("kind") == "memory":
            return agnai.import_book(document, path)
        if "entries" in document:
            return sillytavern.import_book(document, path)
    raise InvalidInput(
        "The JSON contains no lorebook or character card. Pass an export of Marinara, SillyTavern, NovelAI, Agnai or "
        "Risu, a card, or a JSON object with `entries`."
    )
