"""What all the plots share."""

import io
import warnings
from pathlib import Path
from typing import IO, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from eaic_jax.core.display import printable, shortened
from eaic_jax.core.files import replacing

MOST_NAMES = 24
_MOST_MARKERS = 64
STYLE: Any = {
    "text.parse_math": False,  # Users' names may hold dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "legend.fontsize": "small",
}


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows this even if pyplot was never imported."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def make_panels(count: int, title: str, height: float = 4.2, margin: float = 0.0) -> tuple[Figure, list[Axes]]:
    figure = _Figure(figsize=(max(4.4 * count, 6.4) + margin, height), layout="constrained", dpi=120)
    figure.suptitle(printable(title))
    return figure, [figure.add_subplot(1, count, place + 1) for place in range(count)]


def as_label(name: Any) -> str:
    return shortened(printable(str(name)), 40)


def logarithmic(axes: Axes, values: Any) -> None:
    """A log x axis that has room for 0, if the values span enough to need one."""
    values = np.abs(np.asarray(values, float))
    positive = values[np.isfinite(values) & (values > 0)]
    if len(positive) and positive.max() > 30 * positive.min():
        linear_below = 10 ** np.floor(np.log10(max(positive.min(), positive.max() / 300)))
        axes.set_xscale("symlog", linthresh=linear_below, linscale=1)
        axes.set_xlim(
            -0.15 * linear_below if values.min() < linear_below else positive.min() / 1.3, 1.3 * positive.max()
        )
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))


def draw_curve(axes: Axes, x: Any, y: Any, **style: Any) -> Any:
    order = np.argsort(x)
    y = np.where(np.isfinite(y), y, np.nan)
    return axes.plot(x[order], y[order], marker="." if len(x) <= _MOST_MARKERS else None, **style)[0]


def colours_for(count: int) -> Any:
    return (
        [f"C{i}" for i in range(count)]
        if count <= 10
        else matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, count))
    )


def name_lines(figure: Figure, lines: list[Any], names: Any) -> None:
    if len(lines) <= MOST_NAMES:
        figure.legend(lines, [as_label(name) for name in names], loc="outside right center")


def render(figure: Figure, file: IO[bytes] | Path, kind: str) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A name in another script is drawn as boxes.
        figure.savefig(file, format=kind)


def write_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as partial:
        render(figure, partial, path.suffix[1:].lower())
