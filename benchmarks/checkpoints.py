"""Time `eaic audit` and `eaic diff` as whole processes, beside a NumPy script, and check that their counts agree."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import in_own_process

GRID, ONE = "0.001:3:256", "0.1:0.1:1"
PEER = Path(__file__).with_name("checkpoint_peer.py")


def write(path, size, dtype, layout, seed):
    """A GPT's tensors, or a single one, as safetensors or through Orbax."""
    import ml_dtypes  # noqa: F401
    import numpy as np

    from benchmarks.counting import filled, transformer

    if layout == "one":
        arrays = filled([(size // 2000, 2000)], dtype, seed)
    elif layout == "many":
        arrays = filled([(100, 200)] * (size // 20_000), dtype, seed)
    else:
        arrays = transformer(size, 2048, dtype, seed)
    tree = {f"layers.{i // 10}.part{i % 10}.weight": np.asarray(array) for i, array in enumerate(arrays)}
    if path.suffix:
        from safetensors.numpy import save_file

        save_file(tree, path)
    else:
        import orbax.checkpoint as ocp

        ocp.PyTreeCheckpointer().save(path, tree)


def measure(command, runs):
    """The counts, the median time after a run that fills the page cache, and the peak resident bytes.

    A child's peak starts from its parent's, so this needs a fresh process.
    """
    times, peak = [], 0
    while len(times) < 2 or (len(times) <= runs and sum(times) < 30):
        with tempfile.TemporaryFile() as output:
            began = time.perf_counter()
            process = subprocess.Popen([sys.executable, *map(str, command)], stdout=output)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - began)
            if process.returncode:
                sys.exit(f"Failed: {command}")
            output.seek(0)
            text, peak = output.read(), max(peak, usage.ru_maxrss * 1024)
    counts = {name: value for name, value in json.loads(text).items() if name in ("k_eff", "died", "revived")}
    return counts, statistics.median(times[1:]), peak


def jobs(folder):
    """A name, a grid, and functions that give each checkpoint's path in a format."""

    def hub(repo):
        return lambda _: in_own_process(_download, repo)

    def made(size, dtype="bfloat16", layout="gpt", seed=0):
        def path(suffix):
            place = folder / f"{layout}-{size}-{dtype}-{seed}{suffix}"
            if not place.exists():
                in_own_process(write, place, size, dtype, layout, seed)
            return place

        return path

    billion = 10**9
    yield "ResNet-18, 12 million float32", GRID, hub("timm/resnet18.a1_in1k")
    yield "distilgpt2, 82 million float32", GRID, hub("distilbert/distilgpt2")
    yield "SmolLM2, 135 million bfloat16", GRID, hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    yield "1 billion bfloat16", GRID, made(billion)
    yield "2 billion bfloat16", GRID, made(2 * billion)
    yield "3 billion bfloat16", GRID, made(3 * billion)
    yield "1 billion float32", GRID, made(billion, "float32")
    yield "10,000 tensors, 200 million bfloat16", GRID, made(billion // 5, layout="many")
    yield "one tensor, 2.2 billion bfloat16", GRID, made(11 * billion // 5, layout="one")
    yield "one tensor, 2.2 billion bfloat16, Orbax", GRID, made(11 * billion // 5, layout="one")
    yield "1 billion bfloat16, Orbax", GRID, made(billion)
    yield "1 billion bfloat16", GRID, made(billion), made(billion, seed=1)
    yield "1 billion bfloat16, r = 0.1", ONE, made(billion), made(billion, seed=1)
    yield "1 billion bfloat16, Orbax", GRID, made(billion), made(billion, seed=1)
    yield "82 million float32, r = 0.1", ONE, made(82 * 10**6, "float32"), made(82 * 10**6, "float32", seed=1)


def _download(repo):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repo, "model.safetensors")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints are made and kept; they take 30 GB")
    parser.add_argument("--only", default="", help="run the jobs whose names hold this text")
    parser.add_argument("--runs", type=int, default=5)
    arguments, peers, agreed = parser.parse_args(), {}, True
    arguments.folder.mkdir(exist_ok=True)
    print("| Job | eaic | Peak memory | NumPy script | Peak memory | Ours is |\n" + "|---" * 6 + "|")
    for name, grid, *checkpoints in jobs(arguments.folder.absolute()):
        verb = "diff" if len(checkpoints) == 2 else "audit"
        if arguments.only not in f"{verb}, {name}":
            continue
        files = tuple(path(".safetensors") for path in checkpoints)
        given = [path("") for path in checkpoints] if "Orbax" in name else files
        os.sync()
        ours = in_own_process(
            measure, ["-m", "eaic_jax", verb, *given, "--r", grid, "--format", "json"], arguments.runs
        )
        if (grid, files) not in peers:
            peers[grid, files] = in_own_process(measure, [PEER, verb, grid, *files], arguments.runs)
        theirs = peers[grid, files]
        same = theirs[0] == ours[0]
        agreed &= same
        cells = [f"{seconds:.2f} s | {peak / 2**20:,.0f} MB" for _, seconds, peak in (ours, theirs)]
        ratio = f"**{theirs[1] / ours[1]:.1f}x**" + " (RESULTS DIFFER)" * (not same)
        print(f"| `{verb}`, {name} | {' | '.join(cells)} | {ratio} |", flush=True)
    sys.exit(0 if agreed else 1)


if __name__ == "__main__":
    main()
