from hypothesis import given, settings
from hypothesis import strategies as st

from windowfit import count
from windowfit.fitting.text.chunking import get_text_ends, split_text

TEXTS = st.lists(
    st.sampled_from(["tide ", "Rope. ", "灯塔。", "\n", "\n\n", "# Annex\n", "```\n", "x" * 90, " " * 40]), max_size=200
)


def count_tokens(text):
    return count(text, model="gpt-4o").tokens


def split_into_chunks(text, max_characters):
    return [text[span.start : span.stop] for span in split_text(text, max_characters, len)]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(TEXTS.map("".join), st.integers(4, 120))
def test_chunks_and_ends_fit_and_chunks_cover_the_text(text, max_tokens):
    chunks = [text[span.start : span.stop] for span in split_text(text, max_tokens, count_tokens)]
    assert "".join(chunks) == text
    prefix, suffix = get_text_ends(text, max_tokens, count_tokens)
    assert text.startswith(prefix)
    assert text.endswith(suffix)
    assert max(map(count_tokens, [*chunks, prefix, suffix])) <= max_tokens


def test_boundaries_are_preferred_in_the_order_heading_paragraph_sentence():
    paragraph = "The keeper mends a rope. The boats return.\n\n"
    assert split_into_chunks(paragraph * 3 + "Annex B\n" + paragraph * 3, 200)[1].startswith("Annex B")
    assert split_into_chunks(paragraph * 6, 200)[0] == paragraph * 4
    assert split_into_chunks(paragraph.replace("\n\n", " ") * 6, 200)[0].endswith(". ")


def test_a_code_block_that_fits_is_not_split():
    code = "```\n# set up\na = 1\n\n# run\nb = 2\n" + "c = 3\n" * 10 + "```\n"
    assert code in split_into_chunks("The boats return.\n\n" * 7 + code, 200)[1]
