"""What a server must answer, according to transformers running the local copy, in float32 if small."""

import json
from pathlib import Path

from benchmarks.checks import WrongOutputError
from testbed import engine, models

TOKENS = [504, 3575, 282, 4649, 314, 7042]
PROMPTS = [TOKENS[:length] for length in range(3, len(TOKENS) + 1)]
# In bfloat16, a token whose logit is this close to the best may win. That admits a few of 49,152.
TOLERANCE = 0.15


def acceptable_tokens(model: Path) -> list[list[int]]:
    """For each of PROMPTS, the tokens that greedy decoding may give next."""
    saved = model.with_name(f"{model.name}.answers.json")
    key = [PROMPTS, TOLERANCE]
    if not saved.exists() or json.loads(saved.read_text())["key"] != key:
        saved.write_text(json.dumps({"key": key, "tokens": _compute(model)}))
    return json.loads(saved.read_text())["tokens"]


def next_tokens(port: int, prompts: list[list[int]]) -> list[int]:
    body = {"prompt": prompts, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    return [choice["token_ids"][0] for choice in engine.ask(port, "/v1/completions", body)["choices"]]


def check_tokens(command: list[object], tokens: list[int], acceptable: list[list[int]]) -> None:
    if not all(token in good for token, good in zip(tokens, acceptable, strict=True)):
        raise WrongOutputError(f"{command} gave the tokens {tokens}; expected were {acceptable}.")


def _compute(model: Path) -> list[list[int]]:
    import torch
    from transformers import AutoModelForCausalLM

    dtype = torch.float32 if models.weight_bytes(model) < 4e9 else torch.bfloat16
    with torch.inference_mode():
        logits = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(torch.tensor([TOKENS])).logits
    rows = [logits[0, len(prompt) - 1] for prompt in PROMPTS]
    return [(row >= row.max() - TOLERANCE).nonzero().flatten().tolist() for row in rows]
