"""Text generators for the benchmarks. They download nothing."""

import asyncio
import itertools
import pydoc_data.topics
import random
from pathlib import Path

CHAT_ROLES = ("user", "assistant")

_CHINESE_WORDS = "我们 今天 明天 花园 需要 浇水 因为 天气 很热 客户 订单 已经 发货 退款 问题 可以 解决 系统 数据 更新"
_FREQUENT_LETTERS = "etaoinshrdlucmfw"
_WORDS_PER_SENTENCE = 16
_SENTENCE_STRIDE_WORDS = 7
_LINES_PER_SNIPPET = 3


def build_english_sentences():
    words = [word for word in " ".join(pydoc_data.topics.topics.values()).split() if word.isalpha()]
    starts = range(0, len(words) - _WORDS_PER_SENTENCE, _SENTENCE_STRIDE_WORDS)
    return [" ".join(words[start : start + _WORDS_PER_SENTENCE]).capitalize() + "." for start in starts]


def build_chinese_sentences():
    rng = random.Random(0)
    words = _CHINESE_WORDS.split()
    return ["".join(rng.choices(words, k=14)) + "。" for _ in range(5000)]


def build_code_snippets():
    paths = sorted(Path(asyncio.__file__).parent.glob("*.py"))
    lines = "".join(path.read_text("utf-8") for path in paths).splitlines()
    return ["\n".join(snippet) for snippet in itertools.batched(lines, _LINES_PER_SNIPPET, strict=False)]


SENTENCE_BUILDERS = {
    "english": build_english_sentences,
    "chinese": build_chinese_sentences,
    "code": build_code_snippets,
}


def build_chat_messages(texts):
    """Return a message for each of `texts`. The roles alternate, starting with the user."""
    return [{"role": role, "content": text} for text, role in zip(texts, itertools.cycle(CHAT_ROLES))]


class ZipfVocabulary:
    """`word_count` random words, which are sampled by Zipf's law as the words of natural text are."""

    def __init__(self, rng, word_count):
        self._rng = rng
        self.words = ["".join(rng.choices(_FREQUENT_LETTERS, k=rng.randint(3, 8))) for _ in range(word_count)]
        self._cumulative_weights = list(itertools.accumulate(1 / rank for rank in range(1, word_count + 1)))

    def generate_sentence(self, word_count):
        return " ".join(self._rng.choices(self.words, cum_weights=self._cumulative_weights, k=word_count)) + "."
