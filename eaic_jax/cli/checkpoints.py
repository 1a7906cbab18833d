"""`eaic audit` and `eaic diff`."""

import enum
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from eaic_jax.cli.output import Format, FormatOption, PlotOption, check_outputs, tell
from eaic_jax.core.errors import EAICError

_GRID = "a list such as 0.01,0.1,1, or FROM:TO:COUNT for a geometric grid"
_SOURCE = "A file, a folder, or hf://org/name."
ROption = Annotated[
    str | None, typer.Option("--r", help=f"Thresholds in units of sigma: {_GRID}.", show_default="0.1", metavar="GRID")
]
HOption = Annotated[str | None, typer.Option("--h", help="Thresholds given directly, in place of --r.", metavar="GRID")]
IncludeOption = Annotated[
    list[str] | None,
    typer.Option(help="Count only these parameters, or add these tensors that are left out.", metavar="GLOB"),
]
ExcludeOption = Annotated[list[str] | None, typer.Option(help="Leave these tensors out.", metavar="GLOB")]
DepthOption = Annotated[int | None, typer.Option(help="How many components of a name make a layer.", min=1)]
HtmlOption = Annotated[Path | None, typer.Option(help="Also write a self-contained page.", metavar="FILE")]
_BY = "Print this table in full. CSV is by tensor unless this is given."
AuditRows = enum.StrEnum("AuditRows", ["total", "layer", "tensor", "excluded", "step"])
DiffRows = enum.StrEnum("DiffRows", ["total", "layer", "tensor", "excluded", "unmatched"])


def _grid(option: str, text: str | None) -> Any:
    import numpy as np

    from eaic_jax.counting.grid import MOST_THRESHOLDS

    if text is None:
        return None
    try:
        if ":" not in text:
            items = text.strip("[] ").replace(",", " ").split()
            if any(item[:1] == "0" and item.isdigit() and len(item) > 1 for item in items):  # A decimal comma.
                raise ValueError
            return [float(item) for item in items]
        start, stop, count = map(float, text.split(":"))
        if not (0 < min(start, stop) <= max(start, stop) < np.inf and count in range(1, MOST_THRESHOLDS + 1)):
            raise ValueError
    except ValueError:
        raise EAICError(f"{option} {text!r} is not a grid. Give {_GRID}, between positive numbers.") from None
    return np.geomspace(start, stop, int(count))


def _report(result: Any, style: Format, by: str | None, html: Path | None, plot: Path | None) -> None:
    from eaic_jax.report import formats

    if style == Format.json:
        parts = formats.json_parts(result._document())
    elif style == Format.csv:
        parts = formats.csv_parts(result.table(by or ("step" if getattr(result, "steps", None) else "tensor")).columns)
    else:
        more = "\nFor every row, add --by layer, --by tensor or --by excluded."
        parts = [f"{result.table(by)}\n" if by else f"{result}{more}\n"]
    if html:
        from eaic_jax.report.page import write_html

        write_html(result, html)
    if plot:
        from eaic_jax.report.checkpoint_plots import plot_report
        from eaic_jax.report.drawing import write_figure

        write_figure(plot_report(result), plot)
    sys.stdout.writelines(parts)
    if by or style == Format.csv:  # These have no room for them.
        tell(result.notes)


def audit(
    checkpoints: Annotated[list[str], typer.Argument(help=f"{_SOURCE} Several give k_eff over the steps.")],
    r: ROption = None,
    h: HOption = None,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    depth: DepthOption = None,
    units: Annotated[bool, typer.Option("--units", help="Also count rows and columns wholly below h.")] = False,
    log_likelihood: Annotated[
        float | None, typer.Option(help="The model's, summed over its training data, for AIC and EAIC.")
    ] = None,
    by: Annotated[AuditRows | None, typer.Option(help=_BY)] = None,
    html: HtmlOption = None,
    plot: PlotOption = None,
    style: FormatOption = Format.table,
) -> None:
    """Count the effective parameters of a checkpoint: in total, by layer and by tensor."""
    from eaic_jax.auditing.audits import audit as run

    check_outputs(checkpoints, html, plot)
    options: Any = {"include": include, "exclude": exclude, "depth": depth, "curves": bool(html or plot)}
    result = run(checkpoints, _grid("--r", r), h=_grid("--h", h), units=units, log_likelihood=log_likelihood, **options)
    _report(result, style, by, html, plot)


def diff(
    first: Annotated[str, typer.Argument(help=f"{_SOURCE} Its sigma sets h for both.")],
    second: Annotated[str, typer.Argument(help="The later checkpoint, in any format.")],
    r: ROption = None,
    h: HOption = None,
    include: IncludeOption = None,
    exclude: ExcludeOption = None,
    depth: DepthOption = None,
    by: Annotated[DiffRows | None, typer.Option(help=_BY)] = None,
    html: HtmlOption = None,
    plot: PlotOption = None,
    style: FormatOption = Format.table,
) -> None:
    """Show which weights died and revived between two checkpoints."""
    from eaic_jax.auditing.diffs import diff as run

    check_outputs([first, second], html, plot)
    options: Any = {"include": include, "exclude": exclude, "depth": depth, "curves": bool(html or plot)}
    result = run(first, second, _grid("--r", r), h=_grid("--h", h), **options)
    _report(result, style, by, html, plot)
