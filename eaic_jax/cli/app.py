"""The `eaic` command. Each command imports what it needs, so that `eaic --help` starts without JAX."""

import enum
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from eaic_jax.core.errors import EAICError

app = typer.Typer(
    help="How complex a trained model really is, which model to keep, and how far to prune it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
reproduce = typer.Typer(
    help="Refit a table of the EAIC paper, and show it beside the published one.", no_args_is_help=True
)
app.add_typer(reproduce, name="reproduce")


class Format(enum.StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]


def _show(result: Any, style: Format) -> None:
    from eaic_jax.report import formats

    writers = {Format.json: formats.as_json, Format.csv: formats.as_csv}
    print(writers[style](result.to_frame()) if style in writers else result)


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the plots.", file_okay=False)] = Path("eaic-demo"),
    style: FormatOption = Format.table,
) -> None:
    """Train L1-penalized networks on Abalone, rank them by EAIC beside held-out error, and prune the best."""
    from eaic_jax.experiments.demo import run_demo
    from eaic_jax.report.plots import plot

    out.mkdir(parents=True, exist_ok=True)
    result = run_demo()
    _show(result, style)
    for name, plotted in result.plots().items():
        plot(plotted).savefig(out / f"{name}.png")
    print(f"Wrote {', '.join(f'{name}.png' for name in result.plots())} to {out}", file=sys.stderr)


@reproduce.command()
def mnist(
    data: Annotated[Path, typer.Option(help="Keras's mnist.npz.", show_default=False)],
    seeds: Annotated[int, typer.Option(help="How many runs of each network to average.", min=1)] = 3,
    epochs: Annotated[int, typer.Option(help="The paper's figures need 50.", min=1)] = 50,
    style: FormatOption = Format.table,
) -> None:
    """The paper's second table: three networks on MNIST."""
    from eaic_jax.experiments.mnist import reproduce_mnist

    result = reproduce_mnist(data, seeds, epochs)
    _show(result, style)


def main() -> None:
    try:
        app(prog_name="eaic")
    except (EAICError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
