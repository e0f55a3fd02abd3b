"""The real services that the end-to-end tests run against. `e2e/setup` installs them."""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest

INSTALL_DIRECTORY = Path(__file__).parents[1] / ".e2e"
MODEL_DIRECTORY = INSTALL_DIRECTORY / "smollm2"
START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 5
LOG_TAIL_CHARACTERS = 3000
# LiteLLM downloads each of these unless it is told to use its local copy.
LITELLM_DOWNLOADS = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


def find_program(*names):
    """Return the path of the first of `names` that is installed, or fail the test."""
    search_path = os.pathsep.join([os.environ["PATH"], str(INSTALL_DIRECTORY / "bin")])
    for name in names:
        if path := shutil.which(name, path=search_path):
            return Path(path)
    return pytest.fail(f"{names[0]} is missing. Run e2e/setup.", pytrace=False)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
    return port


def wait_until_ready(url, process, log_path):
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return urllib.request.urlopen(url, timeout=5).close()
        except urllib.error.HTTPError as error:  # The server responds with 503 while it loads the model.
            error.close()
        except OSError:
            pass
        time.sleep(0.1)
    log_tail = log_path.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
    return pytest.fail(f"{process.args[0]} did not start:\n{log_tail}", pytrace=False)


@contextmanager
def run_server(command, health_url, directory, environment=None):
    """Run `command` with its log in `directory`, and enter the block once `health_url` responds."""
    log_path = directory / "server.log"
    with log_path.open("wb") as output:
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=output, stderr=output)
    try:
        wait_until_ready(health_url, process, log_path)
        yield
    finally:
        process.terminate()  # Ollama stops its runner process on this signal.
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_TIMEOUT_SECONDS)
        process.kill()
        process.wait()


def find_model_weights():
    weights_path = MODEL_DIRECTORY / "model.gguf"
    if not weights_path.exists():
        pytest.fail("The model is missing. Run e2e/setup.", pytrace=False)
    return weights_path


@dataclass(frozen=True)
class LlamaServer:
    url: str
    """The origin, without /v1."""
    model: str = "smollm2"
    window: int = 2048
    tokenizer: Path = MODEL_DIRECTORY
    """The directory of tokenizer.json and tokenizer_config.json."""


@contextmanager
def run_llama(directory, slots):
    """Run a llama.cpp server with SmolLM2-135M-Instruct. Each slot has 2,048 tokens."""
    port = find_free_port()
    server = LlamaServer(f"http://127.0.0.1:{port}")
    # One thread: llama.cpp's threads busy-wait, and are very slow when they share cores with the tests.
    options = f"--host 127.0.0.1 --port {port} --alias {server.model} -c {slots * server.window} -np {slots} -t 1"
    command = [find_program("llama-server"), "--model", find_model_weights(), "--jinja", *options.split()]
    with run_server(command, f"{server.url}/health", directory):
        yield server


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    with run_llama(tmp_path_factory.mktemp("llama"), slots=1) as server:
        yield server


@pytest.fixture
def llama_client(llama):
    """An unwrapped OpenAI client of `llama`."""
    with openai.OpenAI(base_url=f"{llama.url}/v1", api_key="none") as client:
        yield client


@pytest.fixture
def llama_of_four_slots(tmp_path):
    with run_llama(tmp_path, slots=4) as server:
        yield server


@pytest.fixture(scope="module")
def ollama_url(tmp_path_factory):
    """The origin of an Ollama server that has SmolLM2-135M-Instruct as `smollm2`, with a default window of 512."""
    directory = tmp_path_factory.mktemp("ollama")
    url = f"http://127.0.0.1:{find_free_port()}"
    settings = {"OLLAMA_HOST": url, "OLLAMA_CONTEXT_LENGTH": "512", "OLLAMA_NO_CLOUD": "1"}
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory), **settings}
    (directory / "Modelfile").write_text(f"FROM {find_model_weights()}\n")
    program = find_program("ollama")
    with run_server([program, "serve"], url, directory, environment):
        subprocess.run([program, "create", "smollm2"], cwd=directory, env=environment, capture_output=True, check=True)
        yield url


@pytest.fixture(scope="session")
def run_litellm():
    """A context manager that runs LiteLLM's proxy with a configuration file, and yields its origin."""

    @contextmanager
    def run_litellm(config_path):
        port = find_free_port()
        url = f"http://127.0.0.1:{port}"
        directory = config_path.parent
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "PYTHONPATH": str(Path(__file__).parents[1] / "src"),
            "HF_HUB_OFFLINE": "1",
            "LITELLM_MODE": "PRODUCTION",  # It then reads no .env file.
            **{f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_DOWNLOADS},
        }
        options = f"--telemetry False --host 127.0.0.1 --port {port}"
        command = [find_program("litellm"), "--config", config_path, *options.split()]
        with run_server(command, f"{url}/health/liveliness", directory, environment):
            yield url

    return run_litellm


class PostgresCluster:
    """A temporary PostgreSQL cluster in `directory`."""

    def __init__(self, directory):
        self._directory = Path(directory)
        self._port = find_free_port()
        self._database_ids = itertools.count()
        self._bin_directory = find_program("initdb").resolve().parent
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)
        self._run_program(
            "initdb", "--pgdata=data", "--username=windowfit", "--auth=trust", "--encoding=UTF8", "--no-locale"
        )

    def _run_program(self, name, *arguments):
        command = [self._bin_directory / name, *arguments]
        result = subprocess.run(command, cwd=self._directory, user=self._user, capture_output=True, text=True)
        if result.returncode:
            pytest.fail(f"{name} failed:\n{result.stdout}{result.stderr}", pytrace=False)

    def start(self):
        options = f"-p {self._port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run_program("pg_ctl", "start", "--pgdata=data", "--wait", "--log=server.log", f"--options={options}")

    def stop(self, mode="fast"):
        """Stop the server. The mode `immediate` simulates a crash, so the next start runs recovery."""
        if (self._directory / "data" / "postmaster.pid").exists():
            self._run_program("pg_ctl", "stop", "--pgdata=data", "--wait", f"--mode={mode}")

    def create_database(self):
        """Create an empty database and return its URL."""
        name = f"test_{next(self._database_ids)}"
        self._run_program("createdb", "--host=127.0.0.1", f"--port={self._port}", "--username=windowfit", name)
        return f"postgresql://windowfit@127.0.0.1:{self._port}/{name}"


@pytest.fixture(scope="session")
def postgres():
    """A running PostgreSQL. A test that stops it starts it again."""
    # Not under pytest's temporary directory, which only its owner can access.
    with tempfile.TemporaryDirectory(prefix="windowfit-postgres-") as directory:
        cluster = PostgresCluster(directory)
        cluster.start()
        yield cluster
        cluster.stop("immediate")


@pytest.fixture
def postgres_url(postgres):
    return postgres.create_database()


@pytest.fixture(scope="session")
def chromium():
    """The path to give Playwright as `executable_path`."""
    return str(find_program("chromium", "chromium-browser", "google-chrome"))


@pytest.fixture(scope="module")
def browser(chromium):
    """Playwright's Chromium. It lasts for one module, as its event loop conflicts with `asyncio.run`."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline_flags = [
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-quic",
        ]
        browser = playwright.chromium.launch(executable_path=chromium, args=offline_flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    from dashboard_pages import open_checked_page

    with open_checked_page(browser) as page:
        yield page
