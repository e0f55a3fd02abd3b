"""PDF, DOCX, HTML and CSV files as documents, and files that cannot be read."""

import json
import os
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
from pypdf import PdfWriter
from pypdf.generic import ContentStream, DictionaryObject, NameObject

SENTENCE = "The penalty is 5000 EUR a day."
REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "What is the penalty?"}]}
READ_ARGUMENTS = ("read", "What is the penalty?", "--model", "gpt-4o", "--plan")
INVALID_INPUT_EXIT_CODE = 4


def build_pdf(*page_texts, password=None):
    writer = PdfWriter()
    font = DictionaryObject(
        {NameObject("/Subtype"): NameObject("/Type1"), NameObject("/BaseFont"): NameObject("/Courier")}
    )
    for text in page_texts:
        page = writer.add_blank_page(600, 800)
        fonts = DictionaryObject({NameObject("/F1"): font})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        stream = ContentStream(None, writer)
        stream.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.replace_contents(stream)
        page.compress_content_streams()
    if password is not None:
        writer.encrypt(password, "owner password", algorithm="AES-256")
    output = BytesIO()
    writer.write(output)
    return output.getvalue()


def corrupt_last_stream(pdf):
    offset = pdf.rindex(b"\nstream\n") + 20
    return pdf[:offset] + b"\xff" * 10 + pdf[offset + 10 :]


def build_docx(body, doctype=""):
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    output = BytesIO()
    with ZipFile(output, "w", ZIP_DEFLATED) as archive:
        xml = f'{doctype}<document xmlns="{namespace}"><body>{body}</body></document>'
        archive.writestr("word/document.xml", xml)
    return output.getvalue()


def build_paragraph(text):
    return f"<p><r><t>{text}</t></r></p>"


def build_entity_expansion():
    entities = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    return build_docx(build_paragraph("&e10;"), f'<!DOCTYPE document [<!ENTITY e0 "text">{entities}]>')


def get_prompt(result):
    return json.loads(result.stdout)["messages"][-1]["content"]


READABLE_FILES = {
    "annex.pdf": build_pdf("Annex A", SENTENCE),
    "ANNEX.PDF": build_pdf(SENTENCE),
    "print-restricted.pdf": build_pdf(SENTENCE, password=""),
    "annex.docx": build_docx(build_paragraph(SENTENCE)),
    "annex.html": f"<script>track()</script><p>{SENTENCE}</p>".encode(),
    "utf16.htm": f'<meta charset="utf-8"><p>{SENTENCE}</p>'.encode("utf-16"),
    "annex.csv": f"\ufeffclause;text\r\n7;{SENTENCE}\r\n".encode(),
}
UNREADABLE_FILES = {
    "truncated.pdf": (build_pdf(SENTENCE)[:200], "cannot be read as a PDF"),
    "empty.pdf": (b"", "cannot be read as a PDF"),
    "corrupt.pdf": (corrupt_last_stream(build_pdf("Annex A", SENTENCE)), "cannot be read as a PDF"),
    "encrypted.pdf": (build_pdf(SENTENCE, password="secret"), "is encrypted"),
    "scan.pdf": (build_pdf(""), "run OCR"),
    "truncated.docx": (build_docx(build_paragraph(SENTENCE))[:80], "cannot be read as a DOCX"),
    "encrypted.docx": (b"\xd0\xcf\x11\xe0" + bytes(500), "is encrypted"),
    "entities.docx": (build_entity_expansion(), "cannot be read as a DOCX"),
    "application.html": (b"<script>render()</script>", "no visible text"),
    "latin1.csv": ("name\nCafé\n".encode("latin-1"), "line 2: this is not UTF-8"),
    "logo.png": (b"\x89PNG\r\n", "not a supported type"),
}


@pytest.fixture
def directory(run_cli):
    path = Path("contract")
    path.mkdir()
    (path / "main.txt").write_text("Liability is as stated in the annexes.")
    return path


@pytest.mark.parametrize("filename", READABLE_FILES)
def test_file_is_read_by_name_and_in_a_directory(run_cli, directory, filename):
    (directory / filename).write_bytes(READABLE_FILES[filename])
    for path in (directory, directory / filename):
        result = run_cli("fit", "-q", "--documents", path, stdin=REQUEST)
        assert f"[{filename}]" in get_prompt(result)
        assert SENTENCE in get_prompt(result)
        assert "track()" not in get_prompt(result)
        assert result.stderr == ""
        run_cli(*READ_ARGUMENTS, path)


@pytest.mark.parametrize("filename", UNREADABLE_FILES)
def test_unreadable_file_is_skipped_only_where_loss_is_allowed(run_cli, directory, filename):
    content, expected_message = UNREADABLE_FILES[filename]
    (directory / filename).write_bytes(content)
    skipped = run_cli("fit", "-q", "--documents", directory, stdin=REQUEST)
    assert "Liability" in get_prompt(skipped)
    assert "Skipped" in skipped.stderr
    refuse_arguments = ("fit", "--overflow", "refuse", "--documents", directory)
    refused = run_cli(*refuse_arguments, stdin=REQUEST, exit_code=INVALID_INPUT_EXIT_CODE)
    stopped = run_cli(*READ_ARGUMENTS, directory, exit_code=INVALID_INPUT_EXIT_CODE)
    for result in (skipped, refused, stopped):
        assert filename in result.stderr
        assert expected_message in result.stderr


def test_named_file_is_never_skipped(run_cli):
    Path("annex.pdf").write_bytes(b"%PDF-1.4\n")
    result = run_cli("fit", "--documents", "annex.pdf", stdin=REQUEST, exit_code=INVALID_INPUT_EXIT_CODE)
    assert "annex.pdf cannot be read as a PDF" in result.stderr


def test_pdf_page_without_text_is_named_to_the_user_and_the_model(run_cli):
    Path("annex.pdf").write_bytes(build_pdf(SENTENCE, ""))
    result = run_cli("fit", "-q", "--documents", "annex.pdf", stdin=REQUEST)
    assert "no text on 1 of 2 pages, starting with 2" in result.stderr
    assert "page 2 omitted" in get_prompt(result)


def test_pdf_on_standard_input_is_detected(run_cli):
    result = run_cli(*READ_ARGUMENTS, stdin=build_pdf(""), exit_code=INVALID_INPUT_EXIT_CODE)
    assert "standard input has no text layer" in result.stderr


def test_docx_keeps_tables_and_accepts_tracked_changes(run_cli):
    change = "<p><r><t>Pay in </t></r><del><r><delText>30</delText></r></del><ins><r><t>14 days.</t></r></ins></p>"
    table = f"<tbl><tr><tc>{build_paragraph('Fee')}</tc><tc>{build_paragraph('9 EUR')}</tc></tr></tbl>"
    Path("terms.docx").write_bytes(build_docx(change + table))
    prompt = get_prompt(run_cli("fit", "-q", "--documents", "terms.docx", stdin=REQUEST))
    assert "Pay in 14 days." in prompt
    assert "| Fee | 9 EUR |" in " ".join(prompt.split())


def test_docx_above_the_expansion_limit_is_refused(run_cli):
    Path("large.docx").write_bytes(build_docx(" " * 2**26))
    assert "more than 64 MB of XML" in run_cli(*READ_ARGUMENTS, "large.docx", exit_code=INVALID_INPUT_EXIT_CODE).stderr


def test_html_is_decoded_by_its_declared_charset(run_cli):
    Path("page.html").write_bytes('<meta charset="windows-1252"><p>Café: 5 €</p>'.encode("cp1252"))
    assert "Café: 5 €" in get_prompt(run_cli("fit", "-q", "--documents", "page.html", stdin=REQUEST))


def test_lock_files_are_ignored_and_special_files_are_named(run_cli, directory):
    (directory / "~$annex.docx").write_bytes(b"lock")
    run_cli(*READ_ARGUMENTS, directory)
    os.mkfifo(directory / "pipe.txt")
    result = run_cli(*READ_ARGUMENTS, directory, exit_code=INVALID_INPUT_EXIT_CODE)
    assert "pipe.txt is not a regular file" in result.stderr


def test_html_keeps_list_numbers_and_survives_an_overlong_character_reference(run_cli):
    Path("annex.html").write_text(f'<p>&#{"9" * 5000};</p><ol start="7"><li>{SENTENCE}</ol>', encoding="utf-8")
    assert f"7. {SENTENCE}" in get_prompt(run_cli("fit", "--documents", "annex.html", stdin=REQUEST))
