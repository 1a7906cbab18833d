"""Train each task's models, rank them by every criterion, and judge the rankings on held-out data."""

import argparse
import sys
from pathlib import Path

import jax
import pandas as pd

from benchmarks.study import report, statistics
from benchmarks.study.criteria import CRITERIA
from benchmarks.study.runs import Runs
from benchmarks.study.tasks import TASKS


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    parser.add_argument("mnist", type=Path, help="Keras's mnist.npz")
    parser.add_argument("--cache", type=Path, default=Path(".study"), help="where trained models are kept")
    parser.add_argument("--out", type=Path, default=Path("docs"), help="where study.csv and study.png go")
    parser.add_argument("--no-costs", action="store_true", help="skip the timings, which need an idle machine")
    arguments = parser.parse_args()
    records, costs = [], []
    for task in TASKS:
        print(task.name, file=sys.stderr, flush=True)
        runs = Runs(task, arguments.mnist, arguments.cache)
        records += [{"task": task.name, "reported": task.reported} | runs.record(design) for design in task.designs()]
        if task.reported and not arguments.no_costs:
            costs += [runs.costs(design) for design in task.designs() if design.l2 == 1e-3]
        jax.clear_caches()
    models, names = pd.DataFrame(records), [*CRITERIA, "10% holdout", "5-fold"]
    models.to_csv(arguments.cache / "models.csv", index=False)
    by_task = models.groupby("task", sort=False)
    figures = pd.DataFrame({"task": task} | each for task, rows in by_task for each in statistics.summary(rows, names))
    figures = figures.set_index(["task", "criterion", "axis", "measure"])
    figures.to_csv(arguments.out / "study.csv", float_format="%.3f")
    report.plot(models, arguments.out / "study.png")
    print(*report.tables(figures, models, pd.DataFrame(costs) if costs else None), sep="\n")


if __name__ == "__main__":
    main()
