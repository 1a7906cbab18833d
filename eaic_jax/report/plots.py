"""`plot`: a matplotlib Figure for any result."""

from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from eaic_jax.auditing.audit_results import Audit
from eaic_jax.auditing.diff_results import Diff
from eaic_jax.core.display import Result
from eaic_jax.core.errors import EAICError
from eaic_jax.core.score import CRITERIA, Score
from eaic_jax.counting.counts import Counts
from eaic_jax.curvature.results import DegreesOfFreedom, LeaveOneOut
from eaic_jax.fitting.population import Population
from eaic_jax.fitting.validation_results import CrossValidation
from eaic_jax.glms.fit_results import GLM, GLMs
from eaic_jax.glms.path_results import GLMPath
from eaic_jax.report.checkpoint_plots import plot_report
from eaic_jax.report.drawing import (
    MOST_NAMES,
    STYLE,
    as_label,
    colours_for,
    draw_curve,
    logarithmic,
    make_panels,
    name_lines,
)
from eaic_jax.report.glm_plots import plot_fit, plot_path
from eaic_jax.scoring.comparison import compare
from eaic_jax.scoring.ranking import Comparison
from eaic_jax.scoring.sweep_results import Sweep, Sweeps

_SAFE, _LOWEST = "tab:green", "tab:red"


def _zoom(axes: Axes, sweep: Sweep, least_k_eff: int, *curves: Any) -> None:
    """Fit the y axis to the thresholds up to just past the picks. The ruined models beyond would flatten them."""
    beyond = np.unique(sweep.k_eff[sweep.k_eff < least_k_eff])[-2:]
    values = np.concatenate([curve[sweep.k_eff >= beyond.min(initial=least_k_eff)] for curve in curves])
    values = values[np.isfinite(values)]
    if len(values) and (margin := 0.1 * np.ptp(values)):
        axes.set_ylim(values.min() - margin, values.max() + margin)


def _threshold_axis(result: Counts | Sweep) -> tuple[np.ndarray, str]:
    return (result.r.ravel(), "r = h / sigma of each tensor") if result.h is None else (result.h.ravel(), "threshold h")


def _counts(counts: Counts) -> Figure:
    figure, (curve, bars) = make_panels(2, f"Parameters at or below the threshold, of {counts.k:,}", margin=1.5)
    x, name = _threshold_axis(counts)
    draw_curve(curve, x, 1 - counts.k_eff.ravel() / counts.k, label="this model")
    draw_curve(
        curve, x, counts.gaussian_share.ravel(), label="a Gaussian of the same sigma", color="grey", linestyle="--"
    )
    logarithmic(curve, x)
    curve.set(xlabel=name, ylabel="share at or below h")
    curve.yaxis.set_major_formatter(PercentFormatter(1))
    curve.legend()
    point = int(np.argmin(np.abs(np.nan_to_num(counts.r.ravel()) - 0.1)))
    largest = np.sort(np.argsort(-counts.tensor_k, kind="stable")[: min(MOST_NAMES, np.count_nonzero(counts.tensor_k))])
    shares = 1 - counts.tensor_k_eff.reshape(len(counts.names), -1)[largest, point] / counts.tensor_k[largest]
    bars.barh(range(len(largest)), shares, tick_label=[as_label(counts.names[i]) for i in largest])
    bars.invert_yaxis()
    bars.tick_params(axis="y", labelsize="small")
    bars.xaxis.set_major_formatter(PercentFormatter(1))
    bars.set(xlabel=f"share of each of the largest tensors, at {x[point]:.3g}")
    return figure


def _score(score: Score) -> Figure:
    figure, (axes,) = make_panels(1, "Each criterion's charge for parameters")
    names = [name for name in CRITERIA if getattr(score, name) is not None]
    charges = np.nan_to_num([getattr(score, name) + 2 * score.log_likelihood for name in names])
    axes.bar_label(axes.bar([name.upper().replace("CC", "Cc") for name in names], charges), fmt="{:,.0f}")
    axes.set(ylabel=f"added to -2 log L = {-2 * score.log_likelihood:,.1f}")
    return figure


def _sweep(sweep: Sweep) -> Figure:
    fields = {"test_accuracy": "held-out accuracy", "test_mse": "held-out mean squared error"}
    fields |= {"test_loss": "held-out loss", "perplexity": "perplexity"}
    third = next((name for name in fields if getattr(sweep, name) is not None), None)
    figure, panels = make_panels(2 + bool(third), f"Threshold sweep, k = {sweep.k:,} and n = {sweep.n:,}")
    x, name = _threshold_axis(sweep)
    draw_curve(panels[0], x, sweep.k_eff)
    panels[0].set(ylabel="k_eff, the parameters kept")
    draw_curve(panels[1], x, sweep.eaic, label="EAIC, likelihood fixed", color="grey", linestyle="--")
    panels[1].set(ylabel="criterion (lower is better)")
    if third:
        draw_curve(panels[2], x, getattr(sweep, third))
        panels[2].set(ylabel=fields[third])
    if sweep.safe and sweep.lowest:
        draw_curve(panels[1], x, sweep.pruned_eaic, label="pruned EAIC")
        least = min(sweep.safe.k_eff, sweep.lowest.k_eff)
        _zoom(panels[1], sweep, least, sweep.eaic, sweep.pruned_eaic)
        if third == "perplexity":
            panels[2].set_yscale("log")
        elif third:
            _zoom(panels[2], sweep, least, getattr(sweep, third))
        for pick, row, colour, dashes in (("safe", sweep.safe, _SAFE, "-"), ("lowest", sweep.lowest, _LOWEST, ":")):
            for axes in panels:
                label = f"{pick}: k_eff = {row.k_eff:,}" if axes is panels[1] else None
                axes.axvline((row.r if row.h is None else row.h) or 0, color=colour, linestyle=dashes, label=label)
    for axes in panels:
        logarithmic(axes, x)
        axes.set(xlabel=name)
    panels[1].legend()
    return figure


def _sweeps(sweeps: Sweeps) -> Figure:
    first = next(iter(sweeps.values()))
    title = "Threshold sweeps" + (" (rings mark each safe threshold)" if first.safe else "")
    fields = ["pruned_eaic" if first.safe else "eaic"] + ["test_loss"] * (first.test_loss is not None)
    figure, (kept, *panels) = make_panels(1 + len(fields), title, margin=2)
    lines = []
    for sweep, colour in zip(sweeps.values(), colours_for(len(sweeps)), strict=True):
        x, name = _threshold_axis(sweep)
        lines.append(draw_curve(kept, x, sweep.k_eff, color=colour, linewidth=1, markersize=2))
        kept.set(xlabel=name, ylabel="k_eff, the parameters kept")
        for axes, field in zip(panels, fields, strict=True):
            draw_curve(axes, sweep.k_eff, getattr(sweep, field), color=colour, linewidth=1, markersize=2)
            axes.set(xlabel="k_eff", ylabel=field.replace("_", " ").replace("eaic", "EAIC").replace("test", "held-out"))
            if sweep.safe:
                axes.plot(
                    sweep.safe.k_eff, getattr(sweep.safe, field), "o", color=colour, fillstyle="none", markersize=8
                )
    logarithmic(kept, np.concatenate([_threshold_axis(sweep)[0] for sweep in sweeps.values()]))
    for axes in panels:
        logarithmic(axes, np.concatenate([sweep.k_eff for sweep in sweeps.values()]))
    name_lines(figure, lines, sweeps)
    return figure


def _differences(axes: Axes, table: Any, what: str) -> None:
    places, errors = np.arange(len(table)), np.nan_to_num(table["standard_error"].to_numpy(float))
    axes.errorbar(table["difference"], places, xerr=errors, fmt="o", capsize=2)
    axes.set_yticks(places, [as_label(name) for name in table.index], fontsize="small")
    axes.invert_yaxis()
    axes.set(xlabel=f"{as_label(what)} above the best, with one standard error")


def _validation(validation: CrossValidation) -> Figure:
    table = validation.to_frame()
    shown = table.loc[table["flag"].isna()].iloc[:MOST_NAMES]
    title = f"Cross-validation: the best {len(shown)} of {len(table)}"
    figure, (axes,) = make_panels(1, title, height=max(4.2, 1.2 + 0.22 * len(shown)), margin=1.5)
    _differences(axes, shown, "held-out loss")
    return figure


def _comparison(comparison: Comparison) -> Figure:
    by, table = comparison.by, comparison.to_frame().dropna(subset="rank")
    table = table.loc[np.isfinite(table["difference"])]
    shown, agreement = table.iloc[:MOST_NAMES], comparison.agreement.get(by)
    title = f"Ranked by {by}" + (f": the best {len(shown)} of {len(table)}" if len(shown) < len(table) else "")
    figure, panels = make_panels(1 + bool(agreement), title, height=max(4.2, 1.2 + 0.22 * len(shown)), margin=1.5)
    _differences(panels[0], shown, by)
    if agreement:
        values, losses = table[by].to_numpy(), table["test_loss"].to_numpy()
        panels[1].scatter(values, losses)
        panels[1].scatter(values[:1], losses[:1], color=_SAFE, label=f"picked: {as_label(comparison.best)}")
        interval = f"Kendall's tau {agreement.tau:.2f} (95%: {agreement.low:.2f} to {agreement.high:.2f})"
        panels[1].set(xlabel=as_label(by), ylabel="held-out loss")
        panels[1].set_title(interval, fontsize="medium")
        panels[1].xaxis.set_major_locator(MaxNLocator(5))
        panels[1].legend()
    return figure


def _left_out(result: LeaveOneOut) -> Figure:
    figure, (axes,) = make_panels(1, f"Leave-one-out, with a leverage of {result.leverage:.2f}")
    finite = np.isfinite(result.pointwise)
    axes.scatter(-result.training_pointwise[finite], -result.pointwise[finite], s=8, alpha=0.5, rasterized=True)
    axes.axline((0, 0), slope=1, color="grey", linestyle="--", label="a row with no say in its own prediction")
    axes.set(xlabel="each row's loss in training", ylabel="its loss when left out")
    axes.legend()
    return figure


def _freedom(result: DegreesOfFreedom) -> Figure:
    figure, (axes,) = make_panels(1, "Parameters, and how many of them the data has fixed")
    bars = axes.bar(["k", "degrees of freedom"], [result.k, result.value], yerr=[0, result.standard_error])
    axes.bar_label(bars, [f"{result.k:,}", f"{result.value:,.1f}"])
    return figure


def _population(population: Population) -> Figure:
    figure, panels = make_panels(2, "Training history", margin=2)
    history, lines = population.history, []
    names = [name for name in population if name not in population.diverged]
    for name, colour in zip(names, colours_for(len(names)), strict=True):
        rows = history.loc[[name]]
        for axes, field in zip(panels, ("loss", "k_eff"), strict=True):
            line = draw_curve(axes, rows["epoch"].to_numpy(), rows[field].to_numpy(), color=colour, linewidth=1)
            lines += [line] * (field == "loss")
    for axes, label in zip(panels, ("training loss, without the penalty", "k_eff"), strict=True):
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    losses = history.loc[names, "loss"].to_numpy(float)
    if len(losses) and 0 < 5 * losses.min() < losses.max():
        panels[0].set_yscale("log", subs=(2, 3, 5))
        for set_formatter in (panels[0].yaxis.set_major_formatter, panels[0].yaxis.set_minor_formatter):
            set_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    name_lines(figure, lines, names)
    return figure


_DRAWERS: dict[type, Callable[[Any], Figure]] = {
    Counts: _counts,
    Audit: plot_report,
    Diff: plot_report,
    GLM: plot_fit,
    GLMs: lambda fits: _comparison(compare(fits)),
    GLMPath: plot_path,
    CrossValidation: _validation,
    LeaveOneOut: _left_out,
    DegreesOfFreedom: _freedom,
    Score: _score,
    Sweep: _sweep,
    Sweeps: _sweeps,
    Comparison: _comparison,
    Population: _population,
}


def plot(result: Result) -> Figure:
    """A Figure for the result of any verb. Save it with `savefig`."""
    if type(result) not in _DRAWERS:
        raise EAICError(
            f"Can't plot a {type(result).__name__}. Give the result of a verb, such as count, audit, sweep or compare."
        )
    with matplotlib.rc_context(STYLE):
        return _DRAWERS[type(result)](result)
