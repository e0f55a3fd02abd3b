import base64
import contextlib
import io
import logging
import struct
import wave
import zlib

import pypdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from windowfit.counting.media_metadata import (
    read_duration_seconds,
    read_image_dimensions,
    read_pdf_page_count,
    read_pdf_text,
)

ENCODINGS = {
    "bytes": lambda raw: raw,
    "standard": lambda raw: base64.b64encode(raw).decode(),
    "url-safe, unpadded": lambda raw: base64.urlsafe_b64encode(raw).decode().rstrip("="),
    "line breaks": lambda raw: base64.encodebytes(raw).decode().replace("\n", "\r\n"),
}


@pytest.fixture(params=ENCODINGS)
def encode_data(request):
    return ENCODINGS[request.param]


def build_png(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header)) + bytes(64)


def build_jpeg(width, height, metadata_segments=0):
    metadata = (b"\xff\xe2\xff\xff" + b"\xfb" * 65533) * metadata_segments
    return b"\xff\xd8" + metadata + b"\xff\xc0" + struct.pack(">HBHHB", 17, 8, height, width, 3) + bytes(64)


def build_gif(width, height):
    return b"GIF89a" + struct.pack("<HH", width, height) + bytes(64)


def build_webp(width, height):
    canvas = (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    return b"RIFF" + struct.pack("<I", 86) + b"WEBPVP8X" + struct.pack("<II", 10, 0) + canvas + bytes(64)


def build_pdf(*page_contents, form=b""):
    """Return a PDF 1.5 file whose page objects are in a compressed object stream. `/X Do` draws `form`."""
    page_count = len(page_contents)
    object_stream_id = 3
    xref_id = 4
    form_id = 5
    first_page_id = 10
    first_content_id = first_page_id + page_count
    object_count = first_content_id + page_count

    page_references = " ".join(f"{first_page_id + index} 0 R" for index in range(page_count))
    resources = f"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>/XObject<</X {form_id} 0 R>>>>"
    objects = {1: "<</Type/Catalog/Pages 2 0 R>>", 2: f"<</Type/Pages/Kids[{page_references}]/Count {page_count}>>"}
    for index in range(page_count):
        objects[first_page_id + index] = (
            f"<</Type/Page/Parent 2 0 R{resources}/Contents {first_content_id + index} 0 R>>"
        )

    # An entry is (2, object stream id, index) for a compressed object, and (1, offset, 0) for any other.
    xref_entries = {}
    header = ""
    body = ""
    for index, (object_id, source) in enumerate(objects.items()):
        header += f"{object_id} {len(body)} "
        body += f"{source} "
        xref_entries[object_id] = (2, object_stream_id, index)
    output = bytearray(b"%PDF-1.5\n")

    def write_stream(object_id, entries, content):
        xref_entries[object_id] = (1, len(output), 0)
        content = zlib.compress(content)
        output.extend(f"{object_id} 0 obj\n<<{entries}/Filter/FlateDecode/Length {len(content)}>>\nstream\n".encode())
        output.extend(content + b"\nendstream\nendobj\n")

    write_stream(object_stream_id, f"/Type/ObjStm/N {len(objects)}/First {len(header)}", (header + body).encode())
    write_stream(form_id, f"/Subtype/Form{resources}", form)
    for index, content in enumerate(page_contents):
        write_stream(first_content_id + index, "", content)
    xref_offset = len(output)
    xref_rows = [struct.pack(">BIH", *xref_entries.get(object_id, (0, 0, 0))) for object_id in range(object_count)]
    write_stream(xref_id, f"/Type/XRef/W[1 4 2]/Size {object_count}/Root 1 0 R", b"".join(xref_rows))
    return bytes(output + f"startxref\n{xref_offset}\n%%EOF\n".encode())


def build_text_content(text):
    return f"BT /F 12 Tf ({text}) Tj ET".encode()


def build_wav(seconds):
    output = io.BytesIO()
    with wave.open(output, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(16000 * seconds))
    return output.getvalue()


def build_mp3(seconds):
    return (b"\xff\xfb\x94\x00" + bytes(380)) * round(seconds * 48000 / 1152)


def build_flac(seconds):
    stream_info = 44100 << 44 | 15 << 36 | 44100 * seconds
    return b"fLaC\x80\x00\x00\x22" + bytes(10) + stream_info.to_bytes(8) + bytes(16)


def build_ogg(seconds):
    def build_page(kind, number, position, packet):
        return b"OggS\0" + struct.pack("<BqIIIBB", kind, position, 1, number, 0, 1, len(packet)) + packet

    head = b"OpusHead" + struct.pack("<BBHIhB", 1, 1, 0, 48000, 0, 0)
    return (
        build_page(2, 0, 0, head)
        + build_page(0, 1, 0, b"OpusTags" + bytes(8))
        + build_page(4, 2, 48000 * seconds, bytes(50))
    )


def build_mp4(seconds):
    def build_box(kind, content):
        return struct.pack(">I", 8 + len(content)) + kind + content

    header = build_box(b"mvhd", bytes(12) + struct.pack(">II", 600, 600 * seconds) + bytes(80))
    return build_box(b"ftyp", b"isom\0\0\0\0isom") + build_box(b"mdat", bytes(9000)) + build_box(b"moov", header)


@pytest.mark.parametrize("build_image", [build_png, build_jpeg, build_gif, build_webp])
def test_image_dimensions(build_image, encode_data):
    assert read_image_dimensions(encode_data(build_image(1023, 767))) == (1023, 767)


@pytest.mark.parametrize("segment_count", [1, 8])
def test_jpeg_dimensions_are_read_after_its_metadata(segment_count, encode_data):
    assert read_image_dimensions(encode_data(build_jpeg(4032, 3024, segment_count))) == (4032, 3024)


def test_image_with_zero_width_has_no_dimensions():
    assert read_image_dimensions(build_png(0, 5)) is None


def test_pdf_page_count_and_text(encode_data):
    data = encode_data(build_pdf(build_text_content("First page"), b"", b"/X Do", form=build_text_content("In a form")))
    assert read_pdf_page_count(data) == 3
    assert read_pdf_text(data).split() == ["First", "page", "In", "a", "form"]


def test_pdf_above_the_decompression_limit_has_pages_but_no_text():
    for data in (
        build_pdf(build_text_content("a") * 500_000, b""),
        build_pdf(*[build_text_content("a") * 300_000] * 2),
    ):
        assert (read_pdf_page_count(data), read_pdf_text(data)) == (2, "")


def test_pdf_is_parsed_once(monkeypatch):
    raw = build_pdf(build_text_content("Seen on every turn"))
    assert read_pdf_text(base64.b64encode(raw).decode()) == "Seen on every turn"
    monkeypatch.delattr(pypdf, "PdfReader")
    assert read_pdf_text(base64.b64encode(raw).decode()) == "Seen on every turn"


def test_pypdf_logs_only_for_the_applications_files(caplog):
    broken = b"junk" + build_pdf(build_text_content("a"))[:-40]
    with caplog.at_level(logging.DEBUG):
        assert read_pdf_page_count(broken) is None
        assert not caplog.records
        with contextlib.suppress(pypdf.errors.PyPdfError):
            pypdf.PdfReader(io.BytesIO(broken))
        assert caplog.records


@pytest.mark.parametrize("build_recording", [build_wav, build_mp3, build_flac, build_ogg, build_mp4])
def test_audio_duration(build_recording, encode_data):
    assert read_duration_seconds(encode_data(build_recording(3))) == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("declared_size", [0, 0xFFFFFFFF])
def test_streamed_wav_duration_comes_from_its_size(declared_size):
    raw = build_wav(2)
    size = struct.pack("<I", declared_size)
    assert read_duration_seconds(raw[:4] + size + raw[8:40] + size + raw[44:]) == pytest.approx(2, abs=0.01)


def test_video_duration(encode_data):
    assert read_duration_seconds(encode_data(build_mp4(90))) == 90


@pytest.mark.parametrize(
    "data", ["", b"", "A", "https://example.com/a.png", "\ud83d é", b"\xff\xd8" + b"\xff" * 99_999]
)
def test_invalid_data_has_no_metadata(data):
    assert [
        read_metadata(data) for read_metadata in (read_image_dimensions, read_pdf_page_count, read_duration_seconds)
    ] == [None] * 3
    assert read_pdf_text(data) == ""


SAMPLES = [
    *(build_image(9, 9) for build_image in (build_png, build_jpeg, build_gif, build_webp)),
    build_pdf(build_text_content("a")),
    build_wav(1),
    build_mp3(1),
    build_flac(1),
    build_ogg(1),
    build_mp4(1),
]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, len(SAMPLES) - 1), st.integers(0, 700), st.binary(max_size=8), st.booleans())
def test_corrupt_file_gives_a_positive_value_or_none(sample_index, offset, replacement, is_truncated):
    raw = SAMPLES[sample_index]
    data = raw[:offset] + replacement + (b"" if is_truncated else raw[offset + len(replacement) :])
    values = [*(read_image_dimensions(data) or ()), read_pdf_page_count(data), read_duration_seconds(data)]
    assert all(value is None or value > 0 for value in values)
    assert isinstance(read_pdf_text(data), str)
