import anthropic
import openai
import pytest
from google import genai
from upstream import Upstream


@pytest.fixture
def server(monkeypatch):
    """The scripted server, which is the default origin of each SDK's client."""
    with Upstream(default="The second bed is dry.") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("WINDOWFIT_STORE", raising=False)
        yield server


@pytest.fixture
def openai_client(server):
    return server.register_client(openai.OpenAI())


@pytest.fixture
def anthropic_client(server):
    return server.register_client(anthropic.Anthropic())


@pytest.fixture
def gemini_client(server):
    return server.register_client(genai.Client())
