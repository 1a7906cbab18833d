"""How far distilgpt2 can be pruned: its published weights in a Flax NNX model, swept over a text file.

pip install tokenizers
python examples/distilgpt2.py some.txt
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import eaic_jax as eaic

REPO = "distilbert/distilgpt2"
WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 768, 12, 6, 50257, 1024


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1, self.ln_2 = (nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn = nnx.Dict(c_attn=nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), c_proj=nnx.Linear(WIDTH, WIDTH, rngs=rngs))
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), c_proj=nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.attn.c_attn(self.ln_1(x)).reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = nnx.dot_product_attention(heads[:, :, 0], heads[:, :, 1], heads[:, :, 2], is_causal=True)
        x += self.attn.c_proj(mixed.reshape(x.shape))
        return x + self.mlp.c_proj(nnx.gelu(self.mlp.c_fc(self.ln_2(x))))


class GPT2(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte, self.wpe = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.h = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.wte(tokens) + self.wpe(np.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def load_model() -> eaic.Model:
    shapes = eaic.from_nnx(nnx.eval_shape(lambda: GPT2(nnx.Rngs(0))), "categorical")
    return eaic.load(f"hf://{REPO}", like=shapes, rename=dict.fromkeys(("kernel", "scale", "embedding"), "weight"))


def load_text(path: Path, context: int) -> eaic.Data:
    """Windows of the text, read afresh for each pass. Every token but the first is predicted once."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json"))

    def windows() -> Iterator[tuple[np.ndarray, ...]]:
        with path.open(encoding="utf-8-sig") as file:
            # Whole lines, so that no word is cut in two.
            parts = iter(lambda: "".join(file.readlines(2**16)), "")
            tokens = itertools.chain.from_iterable(tokenizer.encode(part).ids for part in parts)
            window = list(itertools.islice(tokens, 1))
            while len(window := window[-1:] + list(itertools.islice(tokens, context))) > 1:
                padded = np.pad([window], ((0, 0), (0, context + 1 - len(window))))
                yield padded[:, :-1], padded[:, 1:], np.arange(1, context + 1)[None] < len(window)

    return eaic.Data.from_batches(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--context", type=int, default=256, help=f"tokens in a window, up to {POSITIONS}")
    parser.add_argument("--thresholds", type=int, default=12, help="how many values of r, from 0.01 to 1")
    parser.add_argument("--plot", type=Path, default=Path("distilgpt2.png"))
    arguments = parser.parse_args()
    if not 0 < arguments.context <= POSITIONS:
        parser.error(f"--context must be from 1 to {POSITIONS}")
    try:
        data = load_text(arguments.text, arguments.context)
        sweep = eaic.sweep(load_model(), data, r=np.geomspace(0.01, 1, arguments.thresholds))
        print(sweep)
        eaic.plot(sweep).savefig(arguments.plot)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
