"""`eaic glm` and `eaic compare`."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from eaic_jax.cli.output import Format, FormatOption, PlotOption, check_outputs, show
from eaic_jax.core.errors import EAICError

TableArgument = Annotated[Path, typer.Argument(help="A CSV, TSV, Parquet or xlsx file.", show_default=False)]
Criterion = enum.StrEnum("Criterion", ["aic", "aicc", "bic", "eaic", "loo"])
ByOption = Annotated[Criterion | None, typer.Option(help="The criterion. loo is for a path.", show_default="aic")]


def _reading(text: str, **options: Any) -> Any:
    return typer.Option(help=text, rich_help_panel="Reading the table", show_default=False, **options)


def _column(text: str) -> Any:
    return typer.Option(help=text, metavar="COLUMN", show_default=False)


SepOption = Annotated[str | None, _reading("The character between cells, or 'tab'.")]
DecimalOption = Annotated[str | None, _reading("The decimal mark: . or ,")]
SkipOption = Annotated[int | None, _reading("How many rows lie above the header.", min=0)]
SheetOption = Annotated[str | None, _reading("The name of a workbook's sheet.")]
EncodingOption = Annotated[str | None, _reading("Such as shift_jis. UTF-8, UTF-16 and Windows-1252 need none.")]


def _details(fit: Any) -> dict[str, Any]:
    coefficients = fit.to_frame().reset_index().to_dict("records")
    return {"deviance": fit.deviance, "dispersion": fit.dispersion, "coefficients": coefficients}


def glm(
    data: TableArgument,
    formula: Annotated[list[str], typer.Option(help="Such as 'y ~ a + b'. Repeat it to compare.", show_default=False)],
    family: Annotated[
        str,
        typer.Option(
            help="gaussian, binomial, poisson, negative_binomial, gamma, inverse_gaussian, tweedie or multinomial."
        ),
    ] = "gaussian",
    link: Annotated[
        str | None, typer.Option(help="identity, log, logit, probit, cloglog, inverse or inverse_squared.")
    ] = None,
    power: Annotated[float | None, typer.Option(help="Of a Tweedie's variance.", show_default="1.5")] = None,
    weights: Annotated[str | None, _column("Divides the variance, or multiplies a log-probability.")] = None,
    exposure: Annotated[str | None, _column("Multiplies the mean.")] = None,
    offset: Annotated[str | None, _column("Added to the linear predictor.")] = None,
    trials: Annotated[str | None, _column("For a binomial response that counts successes.")] = None,
    l1_ratio: Annotated[
        float | None, typer.Option(help="Fit one formula's penalized path: 1 for the lasso, 0 for ridge.")
    ] = None,
    by: ByOption = None,
    r: Annotated[float | None, typer.Option("--r", help="EAIC's threshold, in sigmas.", show_default="0.1")] = None,
    coefficients: Annotated[
        bool, typer.Option("--coefficients", help="Show every model's, not just the best's.")
    ] = False,
    plot: PlotOption = None,
    style: FormatOption = Format.table,
    sep: SepOption = None,
    decimal: DecimalOption = None,
    skip_rows: SkipOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Fit GLMs to the same rows of a table, and compare them."""
    import eaic_jax as eaic
    from eaic_jax.tables.files import TableFile

    check_outputs([str(data)], None, plot)
    file, criterion = TableFile(data, sep, decimal, skip_rows, sheet, encoding), by and str(by)
    options: Any = {"link": link, "power": power, "weights": weights, "exposure": exposure, "offset": offset}
    if l1_ratio is not None:
        if len(formula) > 1:
            raise EAICError("--l1-ratio fits a path for one formula. Give just one.")
        result = eaic.glm_path(formula[0], file, family, l1_ratio=l1_ratio, by=criterion, r=r, trials=trials, **options)
        shown = [result.best]
        fields = {"strength": result.strength, "dropped": result.best.dropped} | _details(result.best)
        table, more = result.to_frame().rename(index=lambda i: f"strength {result.strengths[i]:.6g}"), {}
    else:
        fits = eaic.glm(formula, file, family, trials=trials, **options)
        result = eaic.compare(fits, by=criterion, r=r)
        table, fields = result.to_frame(), {"best": result.best, "dropped": fits[result.best].dropped}
        shown = [fits[name] for name in (table.index if coefficients else [result.best])]
        more = {name: _details(fit) for name, fit in fits.items()} if style == Format.json else {}
    if plot:
        from eaic_jax.report.drawing import write_figure

        write_figure(eaic.plot(result), plot)
    if style == Format.table:
        print(*[result] * (len(formula) > 1 or l1_ratio is not None), *shown, sep="\n\n")
    else:
        show(result, style, table.rename_axis("name"), {"by": result.by, "notes": list(result.notes)} | fields, more)


def compare(
    table: TableArgument,
    by: ByOption = None,
    style: FormatOption = Format.table,
    sep: SepOption = None,
    decimal: DecimalOption = None,
    skip_rows: SkipOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Rank fits made elsewhere, from the columns name, log_likelihood and k, and optionally n and k_eff."""
    from eaic_jax.scoring.comparison import compare as run
    from eaic_jax.tables.files import TableFile
    from eaic_jax.tables.scores import read_scores

    scores = read_scores(TableFile(table, sep, decimal, skip_rows, sheet, encoding))
    needed = {"aicc": "n", "bic": "n", "eaic": "k_eff"}.get(by or "")
    if needed and all(getattr(score, needed) is None for score in scores.values()):
        raise EAICError(f"--by {by} needs a column named {needed}.")
    result = run(scores, by=by and str(by))
    show(result, style, fields={"by": result.by, "best": result.best, "notes": list(result.notes)})
