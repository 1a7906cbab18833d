"""Time eaic_jax beside its peers, on a GPU if JAX finds one, and check that their results agree. Needs Linux."""

import argparse
import itertools
import os
import sys
from importlib.metadata import version

from benchmarks import counting, glms, sweeping, training
from benchmarks.harness import describe_device, in_own_process, run

SUITES = {"count": counting, "train": training, "sweep": sweeping, "glm": glms}
ON_MNIST = {"train", "sweep"}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--mnist", help="Keras's mnist.npz, for train and sweep")
    parser.add_argument("--only", default="", help="run the jobs whose names hold this text")
    parser.add_argument("--seconds", type=float, default=3, help="how long to repeat each warm call")
    arguments = parser.parse_args()
    suites = arguments.suites or list(SUITES)
    if set(suites) - set(SUITES):
        parser.error(f"the suites are {', '.join(SUITES)}")
    if ON_MNIST.intersection(suites) and not arguments.mnist:
        parser.error("train and sweep need --mnist")
    platform, kind = in_own_process(describe_device)
    on_gpu = platform == "gpu"
    print(
        f"{kind}, {os.cpu_count()} cores;", ", ".join(f"{name} {version(name)}" for name in ("jax", "numpy", "torch"))
    )
    jobs = (SUITES[name].jobs(on_gpu, *[arguments.mnist] * (name in ON_MNIST)) for name in suites)
    chosen = (job for job in itertools.chain.from_iterable(jobs) if arguments.only in job.name)
    sys.exit(0 if run(chosen, arguments.seconds, on_gpu) else 1)


if __name__ == "__main__":
    main()
