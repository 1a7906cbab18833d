"""Plots of an audit and of a diff."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from eaic_jax.auditing.audit_results import CURVE, Audit
from eaic_jax.auditing.diff_results import Diff
from eaic_jax.auditing.layers import grouped
from eaic_jax.auditing.views import SCREEN_THRESHOLDS, spaced
from eaic_jax.core.display import printable, shortened
from eaic_jax.core.errors import EAICError
from eaic_jax.counting.counts import gaussian_share
from eaic_jax.report.drawing import STYLE, as_label, make_panels

HEAT = matplotlib.colormaps["Blues"]
_MOST_TICKS = 40


def heat_title(result: Audit | Diff) -> str:
    return "share at or below h" if isinstance(result, Audit) else "share that died or revived"


def _threshold_curve(axes: Axes, result: Audit | Diff) -> None:
    whole, r = grouped([""] * len(result.names)), CURVE[1:]
    if isinstance(result, Audit):
        axes.plot(r, result._curves(whole)[0, 1:], marker=".", label="this checkpoint")
        axes.plot(r, gaussian_share(r), color="grey", linestyle="--", label="a Gaussian of the same sigma")
        axes.set(ylabel=heat_title(result))
    else:
        view = result._of(whole, curve=True)
        for name, colour, dashes in (("died", "tab:red", "-"), ("revived", "tab:blue", "--")):
            axes.plot(r, view[name][0, 1:] / result.k, dashes, marker=".", color=colour, label=name)
        axes.set(ylabel="share of the matched weights")
    if r[0] <= (point := result._thresholds[0][result._point]) <= r[-1]:
        axes.axvline(point, color="black", linewidth=0.8, linestyle=":", label=result._at)
    axes.set(xscale="log", xlabel="r = h / sigma")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()


def _steps(axes: Axes, result: Audit | Diff) -> None:
    view = result._view("step")
    for column in np.union1d(spaced(result.r.size, SCREEN_THRESHOLDS - 2), [result._point]):
        axes.plot(view["k_eff"][:, column], marker=".", label=f"h = {view['h'][0, column]:.4g}")
    ticks = spaced(len(view["k"]), 8)
    axes.set_xticks(
        ticks, [shortened(printable(Path(view["step"][i]).name), 20) for i in ticks], rotation=30, ha="right"
    )
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.set(xlabel="checkpoint", ylabel="k_eff, at one h for all")
    axes.legend()


def _heat_map(axes: Axes, result: Audit | Diff) -> None:
    layers = result._layers
    image = axes.imshow(result._curves(layers), cmap=HEAT, vmin=0, aspect="auto", interpolation="nearest")
    rows = spaced(len(layers.names), _MOST_TICKS)
    axes.set_yticks(rows, [as_label(layers.names[row]) for row in rows], fontsize="small")
    axes.set_xticks(columns := [0, *range(4, len(CURVE), 3)], [f"{r:g}" for r in CURVE[columns]], fontsize="small")
    axes.set(xlabel="r = h / sigma")
    axes.grid(False)
    axes.figure.colorbar(image, label=heat_title(result), format=PercentFormatter(1))


def _figure(result: Audit | Diff, title: str, height: float, *more: Callable[[Axes, Audit | Diff], None]) -> Figure:
    if not result.curves:
        raise EAICError("This result was counted with curves=False, so it has none to show. Count it again without.")
    drawers = [_threshold_curve, *[_steps] * ("step" in result._views()), *more]
    with matplotlib.rc_context(STYLE):
        figure, panels = make_panels(len(drawers), title, height, margin=1 + 2.5 * len(more))
        for draw, axes in zip(drawers, panels, strict=True):
            draw(axes, result)
    return figure


def plot_curves(result: Audit | Diff) -> Figure:
    return _figure(result, "", 3.6)


def plot_report(result: Audit | Diff) -> Figure:
    height = max(4.2, 1.2 + 0.16 * min(len(result._layers.names), _MOST_TICKS))
    return _figure(result, result._title, height, _heat_map)
