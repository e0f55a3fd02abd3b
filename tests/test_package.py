"""The public names, the cost of importing, and concurrent use."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conversations import (
    APIS,
    Assistant,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    generate_prose,
    generate_table,
)

import windowfit
from windowfit import Budget, fit


def test_the_public_names_exist_and_number_at_most_20():
    assert all(getattr(windowfit, name) for name in windowfit.__all__)
    assert len(windowfit.__all__) <= 20


def test_importing_fit_loads_no_tokenizer_server_or_database():
    program = "import sys; from windowfit import fit; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"splintr", "regex", "pydantic", "aiohttp", "sqlalchemy", "rich", "click"} & set(module_names)


def fit_sample(seed):
    turns = [
        User(generate_prose(40, seed)),
        ToolStep([generate_table(200, seed)]),
        Assistant("So."),
        *build_chat_turns(15 + seed),
    ]
    documents = [generate_prose(60, 100 * seed + index) for index in range(10)]
    return json.dumps(
        fit(build_request_body(APIS[seed % len(APIS)], turns), Budget(max_input=1200), documents=documents).request
    )


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_threads_and_forked_processes_agree():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            threaded = list(threads.map(fit_sample, [seed // 2 for seed in range(24)]))
    finally:
        sys.setswitchinterval(interval)
    with multiprocessing.get_context("fork").Pool(2) as processes:
        forked = processes.map(fit_sample, range(16))
    assert threaded[::2] == threaded[1::2] == forked[:12]
    assert forked == list(map(fit_sample, range(16)))
