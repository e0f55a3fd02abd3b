"""Answers a question from help desk documents. Only the relevant ones are sent.

export OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=none
python examples/rag_bot.py MODEL "How long do refunds take?"
"""

import json
import sys
from pathlib import Path

from openai import OpenAI

from windowfit import Budget, Section, call, wrap

model, question = sys.argv[1:]
documents = map(json.loads, Path(__file__).with_name("helpdesk-documents.jsonl").read_bytes().splitlines())
client = wrap(OpenAI(), Budget(output=100, sections={"documents": Section(max=200)}))

with call(documents=documents) as current_call:
    response = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": question}], temperature=0
    )

print(response.choices[0].message.content)
print(current_call.report, file=sys.stderr)
