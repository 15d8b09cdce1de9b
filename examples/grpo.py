"""GRPO (Shao et al., 2024, arXiv:2402.03300) on a toy task: end the line after 20 more characters.

python examples/grpo.py out/quickstart out/grpo --seed=1
python sample.py --out_dir=out/grpo --start="the " --stop='\\n'

Each batch of samples gives one update, so the ratio of probabilities is 1 and needs no clipping.
"""

import argparse
import copy
from typing import Any

import torch

import steadygpt

PROMPTS = ["the ", "and ", "if ", "for ", "a ", "not ", "in ", "with "]
TEST_PROMPTS = ["to ", "is ", "or ", "as "]
GROUP = 8  # samples of each prompt, which are compared with each other
STEPS, LEARNING_RATE, KL_WEIGHT = 100, 3e-4, 0.02
ON_POLICY: dict[str, Any] = {"temperature": 1, "top_k": 0, "max_new_tokens": 40, "stop": "\n"}


def reward(text: str) -> float:
    return -abs(len(text) - 20)


def measure(lm: steadygpt.LanguageModel) -> float:
    texts = lm.generate([prompt for prompt in TEST_PROMPTS for _ in range(64)], **ON_POLICY)
    return sum(map(reward, texts)) / len(texts)


def train(lm: steadygpt.LanguageModel) -> None:
    reference = copy.deepcopy(lm)
    optimizer = torch.optim.AdamW(lm.model.parameters(), lr=LEARNING_RATE, weight_decay=0)
    for _ in range(STEPS):
        samples = lm.sample([prompt for prompt in PROMPTS for _ in range(GROUP)], **ON_POLICY)
        prompts, completions = [s.prompt_ids for s in samples], [s.completion_ids for s in samples]
        log_probs = lm.log_probs(prompts, completions)
        with torch.no_grad():
            drift = log_probs - reference.log_probs(prompts, completions)  # its mean estimates the KL divergence
        rewards = torch.tensor([float(reward(s.text)) for s in samples], device=log_probs.device).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        loss = -((advantages.flatten() - KL_WEIGHT * drift) * log_probs).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    lm = steadygpt.load(args.model)
    before = measure(lm)
    train(lm)
    print(f"mean reward on other prompts: {before:.3f} -> {measure(lm):.3f}")
    lm.save(args.folder)
