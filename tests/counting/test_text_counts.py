"""Token counts of text without framing: OpenAI's vocabularies, and the estimates for other vendors."""

import base64
import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiktoken_ext import openai_public

from windowfit import Budget, cache, count
from windowfit.counting import get_token_counter, vocabulary
from windowfit.errors import InvalidSetting

RNG = random.Random(7)
SAMPLES = {
    "english": "The lighthouse keeper climbed the stairs each evening, trimmed the wick and wrote down the weather. "
    * 4,
    "german": "Der Leuchtturmwärter stieg jeden Abend die Wendeltreppe hinauf und vermerkte die Windgeschwindigkeit. "
    * 4,
    "chinese": "灯塔的看守人每天傍晚都会爬上楼梯，修剪灯芯，并把当天的天气和经过的船只记录在日志里。"
    "你好，我上周买的那台电脑开不了机，能帮我查一下订单吗？如果不能修，我想退货。"
    "当然可以，请先告诉我订单号和收货地址，我们会在三个工作日之内安排师傅上门检查。"
    "今年公司的收入比去年略有增长，不过原材料涨价，利润反而下降了。",
    "japanese": "灯台守は毎晩らせん階段を上り、ランプの芯を整えてから、その日の天気と通った船を日誌に書き留めた。"
    "すみません、先週買ったパソコンの電源が入らないのですが、注文を調べてもらえますか。"
    "かしこまりました。注文番号とご住所を教えていただければ、三営業日以内に担当者が伺います。",
    "hindi": "प्रकाशस्तंभ का रखवाला हर शाम सीढ़ियाँ चढ़ता, बत्ती ठीक करता "
    "और दिन का मौसम अपनी डायरी में लिखता था। "
    "नमस्ते, पिछले हफ़्ते खरीदा हुआ मेरा कंप्यूटर चालू नहीं हो रहा है। "
    "कृपया अपना ऑर्डर नंबर और पता बताइए, हम तीन दिन में किसी को भेज देंगे।",
    "code": "def trim(wick, *, by=0.5):\n    if wick.length <= by:\n        raise ValueError(f'{wick!r}')\n"
    "    return 0\n" * 4,
    "digits": " ".join(str(RNG.randrange(10**9)) for _ in range(60)),
    "base64": base64.b64encode(RNG.randbytes(900)).decode(),
}
# The counts of SAMPLES by the reference tokenizers that scripts/fit_token_costs.py names.
REFERENCE_COUNTS = {
    "claude-sonnet-4-5": [85, 137, 167, 125, 175, 171, 240, 1048],
    "claude-opus-4-8": [145, 213, 166, 124, 175, 199, 239, 1133],
    "gemini-2.5-flash": [73, 109, 108, 80, 64, 152, 588, 847],
    "deepseek-chat": [77, 121, 89, 100, 145, 136, 239, 850],
    "llama-3.3-70b": [81, 125, 122, 104, 128, 136, 239, 870],
    "mistral-small-latest": [81, 105, 150, 108, 91, 140, 588, 919],
    "qwen3-32b": [81, 125, 96, 96, 222, 136, 588, 891],
}
# The highest count of each sample among the tokenizers that the `unknown` table covers.
MAX_REFERENCE_COUNTS = [93, 157, 279, 242, 265, 164, 589, 976]


def get_chat_counter(model):
    return get_token_counter(model, "openai-chat")


@pytest.mark.parametrize("name", vocabulary.PATTERNS)
def test_packaged_vocabularies_equal_tiktokens(name, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda url, expected_hash: expected_hash)
    published = getattr(openai_public, name)()
    tokens = vocabulary.load_tokens(name)
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    assert hashlib.sha256(b"".join(lines)).hexdigest() == published["mergeable_ranks"]
    assert vocabulary.PATTERNS[name] == published["pat_str"]


def assert_tokens_equal_tiktokens(name, text):
    loaded = vocabulary.get_vocabulary(name)
    expected = loaded.tiktoken_encoding.encode_ordinary(text)
    assert list(loaded.encode_text(text)) == expected, ascii(text[:200])
    assert count(text, Budget(tokenizer=name)).tokens == len(expected)


@pytest.mark.parametrize("name", vocabulary.PATTERNS)
def test_tokens_of_random_fragments_equal_tiktokens(name):
    rng = random.Random(0)
    fragments = [*FRAGMENTS, *"_,，。ſKǅʰ٣²\0\u3000😀", "'S", "'LL", "'ſ", "ABC", "<|", "<|endoftext|>", "<|system|>"]
    for _ in range(10_000):
        assert_tokens_equal_tiktokens(name, "".join(rng.choices(fragments, k=rng.randint(1, 12))))
    for _ in range(10):  # These are encoded in chunks.
        assert_tokens_equal_tiktokens(name, "".join(rng.choices(fragments, k=40_000)).replace("ſ", "s"))


@pytest.mark.parametrize("name", vocabulary.PATTERNS)
def test_tokens_of_every_script_and_of_long_runs_equal_tiktokens(name):
    characters = map(chr, range(0, 0x34000, 7))
    contexts = "".join(f"a{character}'s A{character}b 1{character}23 .{character}\n" for character in characters)
    for text in (contexts, *SAMPLES.values(), *(unit * 30_000 for unit in (" ", "a", "A", "1", ".", "灯", " \n"))):
        assert_tokens_equal_tiktokens(name, text)


def test_threads_get_equal_counts():
    count_uncached = vocabulary.create_text_counter("o200k_base")
    texts = list(SAMPLES.values()) * 200
    with ThreadPoolExecutor(8) as executor:
        assert list(executor.map(count_uncached, texts)) == list(map(count_uncached, texts))


def test_word_cache_of_the_tokenizer_is_bounded_and_cleared(monkeypatch):
    tokenizer = vocabulary.get_vocabulary("o200k_base")._tokenizer
    monkeypatch.setattr(vocabulary, "_CHARACTERS_PER_WORD_CACHE", 1000)
    rng = random.Random(0)
    for _ in range(1005):
        count("".join(rng.choices("qxzjkv", k=100)), model="gpt-4o")
    assert 0 < tokenizer.cache_len <= 11
    cache.clear()
    assert tokenizer.cache_len == 0


@pytest.mark.parametrize("model", REFERENCE_COUNTS)
def test_estimates_are_close_and_upper_bounds_cover_every_script(model):
    for (sample_name, text), expected in zip(SAMPLES.items(), REFERENCE_COUNTS[model], strict=True):
        assert expected <= get_chat_counter(model).count_upper_bound(text), sample_name
        assert get_chat_counter(model).count_estimate(text) == pytest.approx(expected, rel=0.15), sample_name


def test_upper_bound_of_an_unknown_model_covers_every_reference_tokenizer():
    for (sample_name, text), expected in zip(SAMPLES.items(), MAX_REFERENCE_COUNTS, strict=True):
        assert get_chat_counter("house-model").count_upper_bound(text) >= max(
            expected, get_chat_counter("gpt-4").count_estimate(text)
        ), sample_name


@pytest.mark.parametrize("model", ["gpt-4o", "gpt-4", "claude-sonnet-4-5"])
def test_special_tokens_and_lone_surrogates_are_plain_text(model):
    assert get_chat_counter(model).count_estimate("<|endoftext|>") > 3
    assert get_chat_counter(model).count_estimate("cut \ud83d") == get_chat_counter(model).count_estimate("cut \ufffd")


@pytest.mark.parametrize("character", [" ", "a", "\n"])
def test_run_of_a_million_equal_characters_is_counted(character):
    assert get_chat_counter("gpt-4o").count_estimate(character * 1_100_000) == pytest.approx(
        100 * get_chat_counter("gpt-4o").count_estimate(character * 11_000), rel=0.02
    )


def test_text_longer_than_one_chunk_is_counted_exactly():
    sentence = " Keepers trim 12 wicks, don't they?"
    assert get_chat_counter("gpt-4o").count_estimate(sentence * 40_000) == 40_000 * get_chat_counter(
        "gpt-4o"
    ).count_estimate(sentence)


FRAGMENTS = [*" \n\r\t/.'}1aZ灯\x1c\x85\xa0\u2028\u0301\ud83d\ude00", "'s", "//", "word", "  ", "\n\n", "123"]
LINES = st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join) | st.text(max_size=6), max_size=6)


@pytest.mark.parametrize(("model", "name"), [("gpt-4o", "o200k_base"), ("gpt-4", "cl100k_base"), ("gemini", "gemini")])
def test_cached_count_of_joined_lines_equals_the_uncached_count(model, name):
    count_uncached = vocabulary.create_text_counter(name)

    @settings(max_examples=400, derandomize=True, deadline=None)
    @given(LINES)
    def check_joined_count(pieces):
        joined = get_chat_counter(model).join_lines(pieces)
        assert joined == "\n".join(pieces)
        assert get_chat_counter(model).count_estimate(joined) == round(count_uncached(joined))

    check_joined_count()


def test_custom_tokenizer_is_called_once_per_whole_text():
    counted_texts = []

    def count_characters(text):
        counted_texts.append(text)
        return len(text)

    custom_counter = get_token_counter("house-model", "openai-chat", count_characters)
    joined = custom_counter.join_lines(["one", "two"])
    assert (custom_counter.count_estimate(joined), custom_counter.count_upper_bound(joined)) == (7, 7)
    assert counted_texts == ["one\ntwo"]


def test_custom_tokenizer_need_not_be_hashable():
    class UnhashableTokenizer(list):
        def __call__(self, text):
            return len(text)

    assert get_token_counter(None, "gemini", UnhashableTokenizer()).count_estimate("four") == 4


@pytest.mark.parametrize("tokenizer", [str.split, lambda text: -1, lambda text: None])
def test_custom_tokenizer_with_an_invalid_result_raises(tokenizer):
    with pytest.raises(InvalidSetting, match="`tokenizer` must return a number"):
        get_token_counter(None, "openai-chat", tokenizer).count_estimate("two words")


def test_tokenizer_setting_selects_a_vocabulary():
    text = SAMPLES["hindi"]
    cl100k_counter = get_token_counter("house-model", "openai-chat", "cl100k_base")
    o200k_counter = get_token_counter("gpt-4", "openai-chat", "o200k_base")
    assert cl100k_counter.count_upper_bound(text) == get_chat_counter("gpt-4").count_estimate(text)
    assert o200k_counter.count_upper_bound(text) == get_chat_counter("gpt-4o").count_estimate(text)
