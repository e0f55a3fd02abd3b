"""The model that answers the questions."""

import hashlib
import json
import shelve
from contextlib import contextmanager
from pathlib import Path

ANSWER_CACHE_PATH = Path(__file__).parents[2] / ".cache" / "answers.sqlite"
MAX_ANSWER_TOKENS = 16
CONTEXT_SEQUENCE_ID = 1
NON_CONTEXT_PENALTY = -1e4
INVALID_SPAN_SCORE = -1e9


def _load_model(model_name):
    """Return a function from a question and a context to the model's answer."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)

    def generate_answer(question, context):
        inputs = tokenizer(f"{context}\n\nQuestion: {question}\nAnswer:", return_tensors="pt")
        [token_ids] = model.generate(**inputs, max_new_tokens=MAX_ANSWER_TOKENS)
        return tokenizer.decode(token_ids, skip_special_tokens=True)

    def extract_answer(question, context):
        """Return the highest-scoring span over all windows of 512 tokens."""
        options = {"max_length": 512, "stride": 64, "truncation": "only_second", "return_overflowing_tokens": True}
        spans = []
        for window in tokenizer(question, context, **options).encodings:
            output = model(input_ids=torch.tensor([window.ids]))
            penalties = torch.tensor(
                [
                    0 if sequence_id == CONTEXT_SEQUENCE_ID else NON_CONTEXT_PENALTY
                    for sequence_id in window.sequence_ids
                ]
            )
            scores = (output.start_logits[0] + penalties)[:, None] + (output.end_logits[0] + penalties)
            scores[torch.ones_like(scores).triu().tril(MAX_ANSWER_TOKENS) == 0] = INVALID_SPAN_SCORE
            start_token, end_token = divmod(int(scores.argmax()), len(scores))
            start, _ = window.offsets[start_token]
            _, end = window.offsets[end_token]
            spans.append((float(scores.max()), context[start:end]))
        _, answer = max(spans)
        return answer

    if transformers.AutoConfig.from_pretrained(model_name).is_encoder_decoder:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_name)
        return generate_answer
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(model_name)
    return extract_answer


@contextmanager
def open_reader(model_name):
    """Yield a function from a question and a context to the answer of the model `model_name`.

    Decoding is deterministic, so answers are cached on disk, and a later run pays only for prompts that changed.
    """
    run_model = _load_model(model_name)
    with shelve.open(ANSWER_CACHE_PATH) as answers:

        def answer_question(question, context):
            key = hashlib.sha256(json.dumps([model_name, question, context]).encode()).hexdigest()
            if key not in answers:
                answers[key] = run_model(question, context)
            return answers[key]

        yield answer_question
