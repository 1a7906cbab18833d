"""Plots of a GLM's coefficients and of a penalized path."""

import numpy as np
from matplotlib.figure import Figure

from eaic_jax.glms.fit_results import GLM, INTERCEPT
from eaic_jax.glms.path_results import PATH_CRITERIA, GLMPath
from eaic_jax.report.drawing import as_label, colours_for, draw_curve, logarithmic, make_panels, name_lines

_MOST_TERMS = 40
_MOST_NAMED = 10


def _term(label: object) -> str:
    return as_label(": ".join(map(str, label)) if isinstance(label, tuple) else label)


def plot_fit(fit: GLM) -> Figure:
    table = fit.to_frame().dropna(subset="estimate")
    slopes = table[table.index.get_level_values("term") != INTERCEPT]
    table = slopes if len(slopes) else table
    strongest = np.argsort(-np.nan_to_num(np.abs(table["statistic"].fillna(table["estimate"]))), kind="stable")
    shown = table.iloc[np.sort(strongest[:_MOST_TERMS])]
    title = "Coefficients" + f", the {len(shown)} clearest of {len(table):,}" * (len(shown) < len(table))
    figure, (axes,) = make_panels(1, title, height=max(3, 1.2 + 0.22 * len(shown)), margin=1)
    places, errors = np.arange(len(shown)), 1.96 * np.nan_to_num(shown["standard_error"])
    axes.errorbar(shown["estimate"], places, xerr=errors, fmt="o", capsize=2)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(places, [_term(label) for label in shown.index], fontsize="small")
    axes.invert_yaxis()
    axes.set(xlabel="estimate" + ", with 1.96 standard errors" * bool(errors.any()))
    return figure


def plot_path(path: GLMPath) -> Figure:
    figure, (criteria, slopes) = make_panels(2, f"Penalized path: {path.by} chooses {path.strength:.4g}", margin=2.5)
    lowest = [float(np.nanmin(getattr(path, by))) for by in PATH_CRITERIA if path._choice(by) is not None]
    for by in PATH_CRITERIA:
        if (point := path._choice(by)) is not None:
            line = draw_curve(criteria, path.strengths, getattr(path, by), label=by, linewidth=1 + (by == path.by))
            criteria.plot(path.strengths[point], getattr(path, by)[point], "o", color=line.get_color())
    # The nearly empty models would flatten the part that matters.
    room = max(2 * (max(lowest) - min(lowest)), 2 * float(path.df.max()), 10)
    criteria.set_ylim(min(lowest) - 0.05 * room, min(criteria.get_ylim()[1], max(lowest) + room))
    criteria.set(ylabel="criterion (lower is better)")
    criteria.legend()
    table = path.coefficients.dropna(axis=1)
    labels = table.loc[:, table.columns.get_level_values("term") != INTERCEPT].columns
    values = np.array([each.model.params["slopes"].T.ravel() for each in path._estimates])
    largest = np.argsort(-np.abs(values).max(axis=0), kind="stable")
    order = np.argsort(path.strengths)
    slopes.plot(path.strengths[order], values[order][:, largest[_MOST_NAMED:]], color="lightgrey", linewidth=0.8)
    named = largest[:_MOST_NAMED]
    lines = [
        draw_curve(slopes, path.strengths, values[:, i], color=c)
        for i, c in zip(named, colours_for(len(named)), strict=True)
    ]
    name_lines(figure, lines, [_term(labels[i]) for i in named])
    slopes.set(ylabel="standardized slope")
    for axes in (criteria, slopes):
        axes.axvline(path.strength, color="black", linewidth=0.8, linestyle=":")
        axes.set_xscale("log") if path.strengths.min() > 0 else logarithmic(axes, path.strengths)
        axes.set(xlabel="strength")
    return figure
