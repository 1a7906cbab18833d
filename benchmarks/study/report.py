"""The study's tables, in Markdown, and its plot."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.study.tasks import AXES

LOO = "Leave-one-out"


def _table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def tables(figures, models, costs):
    """`figures` is indexed by task, criterion, axis and measure."""
    names = figures.index.unique("criterion")
    reported, developed = (models.loc[models["reported"] == each, "task"].unique() for each in (True, False))

    def at(task, name, measure, axis="pooled"):
        return figures.loc[task, name, axis, measure]

    def both(task, name):
        return f"{at(task, name, 'tau_loss').value:.2f}, {at(task, name, 'regret').value:.0%}"

    def cost(name):
        return "" if costs is None else f"{costs[name].median():.2g} ({costs[name].max():.2g})"

    def interval(task, name, measure):
        style = ".0%" if measure == "regret" else ".2f"
        return "{:{s}} ({:{s}} to {:{s}})".format(*at(task, name, measure), s=style)

    def mean_along(name, axis):
        return f"{np.mean([at(task, name, 'tau_loss', axis).value for task in reported]):.2f}"

    def ratios(rows):
        ratio = (rows["estimated_deviance"] / rows["deviance"]).to_numpy()
        return [str(len(rows)), *(f"{each:.3g}" for each in np.quantile(ratio, [0.05, 0.5, 0.95], method="nearest"))]

    rows = [[name, *(both(task, name) for task in reported), cost(name)] for name in names]
    yield _table("Tau against held-out loss, and regret", ["Criterion", *reported, "Cost (most)"], rows)
    rows = [[name, *(both(task, name) for task in developed)] for name in names]
    yield _table("The same on the development tasks", ["Criterion", *developed], rows)
    rows = [[task, *(interval(task, LOO, each) for each in ("tau_loss", "tau_error", "regret"))] for task in reported]
    yield _table(f"{LOO}, with 95% intervals", ["Task", "Tau, loss", "Tau, error", "Regret"], rows)
    rows = [[name, *(mean_along(name, axis) for axis in AXES)] for name in names]
    yield _table("Tau along each axis, as a mean over the reporting tasks", ["Criterion", *AXES], rows)
    rows = [[str(flag), *ratios(each)] for flag, each in models[models["reported"]].groupby("reliable")]
    yield _table("Estimated over held-out deviance", ["Reliable", "Models", "5%", "Median", "95%"], rows)


def plot(models, path):
    groups = list(models[models["reported"]].groupby("task", sort=False))
    figure = Figure(figsize=(3.1 * len(groups), 5.8), layout="constrained", dpi=110)
    for (top, bottom), (task, rows) in zip(figure.subplots(2, len(groups)).T, groups, strict=True):
        for axes, name in ((top, "EAIC, r = 0.1"), (bottom, LOO)):
            colours = np.where(rows["reliable"], "C0", "C1") if name == LOO else "grey"
            places = rows[name].rank()
            axes.scatter(places, rows["loss"], s=14, c=colours)
            axes.scatter(1, rows["loss"][places.idxmin()], s=110, facecolors="none", edgecolors="black")
            axes.set(xlabel=f"rank by {name if name != LOO else name.lower()}")
            axes.spines[["top", "right"]].set_visible(False)
        top.set_title(task)
    figure.supylabel("held-out loss")
    figure.suptitle("A ring marks each pick. Orange models are those that loo flags as unreliable.", fontsize="medium")
    figure.savefig(path)
