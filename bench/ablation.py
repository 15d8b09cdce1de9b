"""From nanoGPT's recipe to the default, one ingredient at a time, three seeds each.

python -m bench.ablation [train.py's flags]
"""

import contextlib
import sys

import compare
import sweep
from steadygpt.errors import run_script

FOLDER = "out/ablation"
SHAPE = "--n_layer=4 --n_head=4 --n_embd=128 --block_size=64 --batch_size=12 --max_iters=300 --eval_interval=50"
# Each ingredient, and the flags that turn it off. The last run has all of them, and so no flags.
INGREDIENTS = {
    "fast_path": "--plain_path=true --dtype=float32",
    "muon": "--optimizer=adamw --learning_rate=1e-3 --beta1=0.9 --beta2=0.99",
    "linear_decay": "--schedule=cosine",
    "modern_blocks": "--arch=gpt2 --bias=false --exact_gelu=true",
    "untied_head": "--tie_embeddings=true",
    "embed_norm": "--embed_norm=false",
    "qk_norm": "--qk_norm=false",
}


def main() -> int:
    given = sys.argv[1:] or ["--dataset=shakespeare_char"]
    names = ["nanogpt", *(f"+{name}" for name in INGREDIENTS)]
    names[-1] = "steadygpt"
    folders = [f"{FOLDER}/{name}" for name in names]
    for count, folder in enumerate(folders):
        flags = " ".join([SHAPE, *list(INGREDIENTS.values())[count:]]).split()
        with contextlib.redirect_stdout(sys.stderr):
            if status := sweep.main([*flags, *given, "--seed=1,2,3", f"--out_dir={folder}"]):
                return status
    compare.main(folders)
    with contextlib.redirect_stdout(sys.stderr):  # the README's plot
        compare.main([folders[0], folders[-1], f"--plot={FOLDER}/loss.png"])
    return 0


if __name__ == "__main__":
    run_script(main)
