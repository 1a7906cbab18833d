"""Every public function and command, on a small input, a large one and one ten times larger, in untuned shapes."""

import argparse
import resource
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

import eaic_jax as eaic
from benchmarks.harness import in_own_process, measure

GRID = np.geomspace(1e-3, 3, 97)
FORMULA = "y ~ a + b + region"


@cache
def _block(dtype, zeros, seed):
    import ml_dtypes  # noqa: F401 - It names bfloat16.

    rng = np.random.default_rng(seed)
    block = rng.standard_normal(1_000_003, np.float32) * (rng.random(1_000_003) >= zeros)
    return block.astype(dtype)


def values(size, dtype="float32", zeros=0.0, seed=0):
    return np.resize(_block(dtype, zeros, seed)[: np.prod(size)], size)


def tensors(count, seed=0):
    """Of 10,000 values on average, in 200 shapes."""
    shapes = [(61 + i % 200 // 10 * 4, 83 + i % 10 * 4) for i in range(count)]
    return {
        f"layers.{i}.kernel": values(shape, seed=seed) * (1 + i % 7)
        for i, shape in zip(range(count), shapes, strict=True)
    }


def network(kind, key=0):
    from flax import nnx

    from benchmarks.study.networks import CNN, MLP

    rngs = nnx.Rngs(key)
    return eaic.from_nnx(CNN(169, 9, 7, rngs) if kind == "CNN" else MLP((169, 93, 41, 7), rngs), "categorical")


def rows(count):
    x = np.random.default_rng(0).standard_normal((count, 169), np.float32)
    return x, (x[:, :7] + x[:, 7:14] ** 2).argmax(axis=1)


def table(count):
    import pandas as pd

    rng = np.random.default_rng(0)
    a, b, region = rng.normal(size=count), rng.random(count), rng.integers(23, size=count)
    y = rng.poisson(np.exp(0.3 * a - b + region % 3 / 4))
    return pd.DataFrame({"y": y, "a": a.round(4), "b": b.round(4), "region": np.char.add("r", region.astype(str))})


def on_tensors(verb, make, in_jax, size, _):
    import jax

    tree = jax.block_until_ready(jax.device_put(make(size))) if in_jax else make(size)
    return partial(verb, eaic.from_function(np.dot, tree, "gaussian"))


def count(model):
    return eaic.count(model, GRID).k_eff


def prune(model):
    return eaic.prune(model, r=0.3)


def traced_count(model):
    import jax

    return int(jax.jit(eaic.ops.k_eff)(model.params, 0.3))


def on_rows(verb, kind, size, _, **options):
    data = eaic.Data(*rows(size))
    (model,) = eaic.train(network(kind), eaic.Data(*rows(1009)), penalties=eaic.L2(0.01), epochs=30).values()
    subject = {"a": model, "b": eaic.prune(model, r=0.5)} if verb == "compare" else model
    return partial(getattr(eaic, verb), subject, data, **options)


def loader(size, _):
    (x, y), model = rows(size), network("MLP")

    def batches():
        return ((x[start : start + 77], y[start : start + 77]) for start in range(0, size, 77))

    return lambda: eaic.score(model, eaic.Data.from_batches(batches))


def traced_likelihood(size, _):
    import jax

    return lambda model=network("MLP"), data=rows(size): np.asarray(jax.jit(eaic.ops.log_likelihood)(model, *data))  # noqa: B008


def members(kept, size, folder):
    data, make = eaic.Data(*rows(1009)), partial(network, "MLP")
    return lambda: eaic.train(
        make, data, seeds=range(size), epochs=3, checkpoint=tempfile.mkdtemp(dir=folder) if kept else None
    )


def stored(verb, size, folder):
    model, path = eaic.from_function(np.dot, tensors(size), "gaussian"), folder / "first.safetensors"
    eaic.save(model, path)
    eaic.save(model.replace(params=tensors(size, 1)), folder / "second.safetensors")
    audit = eaic.audit(path) if verb in ("write_html", "plot") else None
    return {
        "save": lambda: eaic.save(model, path),
        "load": lambda: eaic.load(path, model),
        "parameters": lambda: eaic.parameters(path),
        "audit": lambda: eaic.audit(path, GRID),
        "diff": lambda: eaic.diff(path, folder / "second.safetensors"),
        "write_html": lambda: eaic.write_html(audit, folder / "page.html"),
        "plot": lambda: eaic.plot(audit).savefig(folder / "plot.png"),
    }[verb]


def fitted(verb, size, _, **options):
    return partial(getattr(eaic, verb), FORMULA, table(size), "poisson", **options)


def write_inputs(name, size, folder):
    if name == "glm":
        table(size).to_csv(folder / "table.csv", index=False)
    elif name == "compare":
        lines = (f"model {i},{-900 - i % 17},{3 + i % 11},500\n" for i in range(size))
        (folder / "table.csv").write_text("name,log_likelihood,k,n\n" + "".join(lines))
    elif size:
        stored("save", size, folder)


def command(line, size, folder):
    in_own_process(write_inputs, line.split()[0], size, folder)
    arguments = [sys.executable, "-m", "eaic_jax", *(word.replace("FORMULA", FORMULA) for word in line.split())]
    # By way of a small process, since a child's peak starts at that of its parent.
    script = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3)\n"
    script += f"print(resource.getrusage({resource.RUSAGE_CHILDREN}).ru_maxrss * 1024)"

    def run():
        run.peak = int(subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=folder))

    return run


def jobs():
    """Each name, its small and its large size, and how to prepare a size."""
    sparse, many = partial(values, dtype="bfloat16", zeros=0.95), (7, 601)
    yield "`count`, one NumPy tensor", (10_007, 30_000_001), partial(on_tensors, count, values, False)
    yield "`count`, bfloat16 with 95% zeros", (10_007, 30_000_001), partial(on_tensors, count, sparse, True)
    yield "`count`, JAX tensors", many, partial(on_tensors, count, tensors, True)
    yield "`prune`, one NumPy tensor", (10_007, 30_000_001), partial(on_tensors, prune, values, False)
    yield "`prune`, JAX tensors", many, partial(on_tensors, prune, tensors, True)
    yield "`ops.k_eff`, one tensor", (10_007, 30_000_001), partial(on_tensors, traced_count, values, True)
    yield "`ops.log_likelihood`, rows", (211, 30_011), traced_likelihood
    yield "`score`, rows of a loader", (211, 30_011), loader
    for verb in ("score", "sweep", "find_threshold", "saliency", "loo", "train"):
        options = {"epochs": 2} if verb == "train" else {}
        yield f"`{verb}`, rows, MLP", (211, 30_011), partial(on_rows, verb, "MLP", **options)
        yield f"`{verb}`, rows, CNN", (211, 3001), partial(on_rows, verb, "CNN", **options)
    yield "`degrees_of_freedom`, rows, MLP", (211, 3001), partial(on_rows, "degrees_of_freedom", "MLP", probes=4)
    yield "`compare` of two, rows, MLP", (211, 3001), partial(on_rows, "compare", "MLP")
    yield "`cross_validate`, rows, MLP", (211, 30_011), partial(on_rows, "cross_validate", "MLP", epochs=2)
    yield "`train`, members", (2, 11), partial(members, False)
    yield "`train` with `checkpoint=`, members", (2, 11), partial(members, True)
    for verb in ("save", "load", "parameters", "audit", "diff", "plot", "write_html"):
        yield f"`{verb}`, tensors", many, partial(stored, verb)
    yield "`glm`, rows", (211, 100_003), partial(fitted, "glm")
    yield "`glm_path`, rows", (211, 30_011), partial(fitted, "glm_path")
    yield "`eaic audit`, tensors", many, partial(command, "audit first.safetensors")
    yield "`eaic diff`, tensors", many, partial(command, "diff first.safetensors second.safetensors")
    yield "`eaic glm`, rows", (211, 100_003), partial(command, "glm table.csv --formula FORMULA --family poisson")
    yield "`eaic compare`, models", many, partial(command, "compare table.csv")
    yield "`eaic reproduce abalone`", (0,), partial(command, "reproduce abalone")
    yield "`eaic demo`", (0,), partial(command, "demo")


def without_result(prepare):
    function = prepare()

    def run():
        function()
        run.peak = getattr(function, "peak", 0)

    return run


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("only", nargs="*", help="run the jobs whose names hold any of these")
    only = parser.parse_args().only
    print("| Job, and what grows | Sizes | Small | Large | Ten times that | Growth |\n" + "|---" * 6 + "|")
    for name, sizes, prepare in jobs():
        if only and not any(text in name for text in only):
            continue
        timings = []
        for size in (*sizes, 10 * sizes[1]) if len(sizes) > 1 else sizes:
            with tempfile.TemporaryDirectory() as folder:
                timings.append(
                    in_own_process(measure, partial(without_result, partial(prepare, size, Path(folder))), 0.5)
                )
        cells = [f"{each.first:.2f}, {each.warm:.3g}, {each.host_bytes / 2**20:,.0f}" for each in timings]
        cells += [f"{timings[2].warm / timings[1].warm:.1f}x"] if len(sizes) > 1 else [""] * 3
        print(f"| {name} | {'; '.join(f'{size:,}' for size in sizes if size)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
