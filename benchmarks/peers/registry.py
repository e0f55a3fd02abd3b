"""The adapters by name."""

import time
from contextlib import closing
from functools import partial

from peers import fitters


def _start_headroom_proxy():
    # Imported here, so that its HTTP libraries do not count towards the other libraries' import time and memory.
    from peers.headroom_proxy import HeadroomProxyFitter

    return HeadroomProxyFitter()


FITTERS = {
    "windowfit": fitters.WindowfitFitter,
    "headroom": fitters.HeadroomFitter,
    "headroom's proxy": _start_headroom_proxy,
    "headroom, then window": partial(fitters.SlidingWindowFitter, fitters.HeadroomFitter),
    "Masking": fitters.MaskingFitter,
    "Masking, then window": partial(fitters.SlidingWindowFitter, fitters.MaskingFitter),
    "Sliding window": fitters.SlidingWindowFitter,
    "LangChain, exact": fitters.LangChainExactFitter,
    "LangChain, rough": fitters.LangChainApproximateFitter,
    "LangChain, summaries": fitters.LangChainSummaryFitter,
    "LiteLLM": fitters.LiteLLMFitter,
    "pydantic-ai": fitters.PydanticAIFitter,
    "agent-framework": fitters.AgentFrameworkFitter,
}


def measure_library(measure, name):
    """Import the library `name`, and return the result of `measure` for its adapter."""
    start = time.process_time()
    fitter = FITTERS[name]()
    fitter.import_ms = 1000 * (time.process_time() - start)
    with closing(fitter):
        return measure(fitter)
