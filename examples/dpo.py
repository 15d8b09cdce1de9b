"""DPO (Rafailov et al., 2023, arXiv:2305.18290) on a toy task: of two texts, prefer the one with more of the letter e.

python examples/dpo.py out/quickstart out/dpo --seed=1
python sample.py --out_dir=out/dpo --start="the "

Your own preferences go in place of make_pairs. Prompts and completions may be text, messages or ids.
"""

import argparse
import copy
import random
from typing import Any

import torch
from torch.nn import functional as F

import steadygpt

PROMPTS = ["the ", "and ", "if ", "for ", "a ", "not ", "in ", "with "]
TEST_PROMPTS = ["to ", "is ", "or ", "as "]
STEPS, BATCH_SIZE, LEARNING_RATE, BETA = 100, 16, 1e-4, 0.5
SAMPLING = {"temperature": 1, "top_k": 0, "max_new_tokens": 24}


def share_of_e(text: str) -> float:
    return text.count("e") / max(1, len(text))


def make_pairs(lm: steadygpt.LanguageModel) -> list[tuple[Any, Any, Any]]:
    """Each is a prompt, the chosen completion and the rejected one."""
    pairs = []
    for prompt in PROMPTS:
        samples = sorted(lm.sample([prompt] * 128, **SAMPLING), key=lambda sample: share_of_e(sample.text))
        for rejected, chosen in zip(samples[:64], samples[64:], strict=True):
            pairs.append((prompt, chosen.completion_ids, rejected.completion_ids))
    return pairs


def measure(lm: steadygpt.LanguageModel) -> float:
    return share_of_e("".join(lm.generate([prompt for prompt in TEST_PROMPTS for _ in range(64)], **SAMPLING)))


def train(lm: steadygpt.LanguageModel) -> None:
    pairs, reference = make_pairs(lm), copy.deepcopy(lm)
    optimizer = torch.optim.AdamW(lm.model.parameters(), lr=LEARNING_RATE, weight_decay=0)
    for _ in range(STEPS):
        prompts, chosen, rejected = zip(*random.sample(pairs, BATCH_SIZE), strict=True)
        margin = lm.log_probs(prompts, chosen) - lm.log_probs(prompts, rejected)
        with torch.no_grad():
            reference_margin = reference.log_probs(prompts, chosen) - reference.log_probs(prompts, rejected)
        loss = -F.logsigmoid(BETA * (margin - reference_margin)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    lm = steadygpt.load(args.model)
    before = measure(lm)
    train(lm)
    print(f"share of e on other prompts: {before:.3f} -> {measure(lm):.3f}")
    lm.save(args.folder)
