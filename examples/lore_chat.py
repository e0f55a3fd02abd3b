"""A role-play that adds lorebook entries to the prompt when their keys match. Each input line is a user message.

export OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=none
python examples/lore_chat.py MODEL
"""

import sys
from pathlib import Path

from openai import OpenAI

from windowfit import Budget, call, lore, wrap

book = lore.load(Path(__file__).with_name("saltmere.json"))
chat_lore = lore.Lore([book], user="Mika", char="Tobin", placement="authored")
# The wrapped client keeps the lore's timers and variables between turns.
client = wrap(OpenAI(), Budget(output=60), lore=chat_lore)
messages = [{"role": "system", "content": "You are Tobin, a harbour pilot. Answer in two sentences."}]

for line in filter(None, map(str.strip, sys.stdin)):
    messages.append({"role": "user", "content": line})
    with call() as current_call:
        response = client.chat.completions.create(model=sys.argv[1], messages=messages)
    messages.append({"role": "assistant", "content": response.choices[0].message.content})
    print("Tobin:", messages[-1]["content"], flush=True)
    print("Lore:", *(entry.id for entry in current_call.fitted.lore.included), file=sys.stderr)
