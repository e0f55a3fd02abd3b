"""Measure what `embedding_model` adds to `fit`, on Linux. Run: python benchmarks/embeddings.py FILE

FILE is JSON Lines with a `question` and its `documents`. Run it twice, because the first run prepares the model.
"""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

from windowfit import Budget, cache, fit

MODEL = "minishlab/potion-multilingual-128M"
MAX_INPUT = 350
KIBIBYTES_PER_MEBIBYTE = 1024


def measure_fit_ms(case, embedding_model, *, is_cold=False):
    if is_cold:
        cache.clear()
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": case["question"]}]}
    start = time.process_time()
    fit(request, Budget(max_input=MAX_INPUT, embedding_model=embedding_model), documents=case["documents"])
    return 1000 * (time.process_time() - start)


def get_peak_memory_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // KIBIBYTES_PER_MEBIBYTE


def main():
    first_case, *cases = map(json.loads, Path(sys.argv[1]).read_text(encoding="utf-8").splitlines())
    measure_fit_ms(first_case, None)
    lexical_ms = statistics.median(measure_fit_ms(case, None) for case in cases)
    lexical_mb = get_peak_memory_mb()
    print(f"Loading and the first fit: {measure_fit_ms(first_case, MODEL):.0f} ms")
    semantic_ms = statistics.median(measure_fit_ms(case, MODEL) for case in cases)
    print(f"Added to peak memory: {get_peak_memory_mb() - lexical_mb} MB")
    print(f"Added to a new question: {semantic_ms - lexical_ms:.1f} ms")
    cold_ms = statistics.median(
        measure_fit_ms(case, MODEL, is_cold=True) - measure_fit_ms(case, None, is_cold=True) for case in cases
    )
    print(f"Added with an empty cache: {cold_ms:.1f} ms")


if __name__ == "__main__":
    main()
