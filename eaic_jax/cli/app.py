"""The `eaic` command. Each command imports what it needs, so that `eaic --help` starts without JAX."""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from eaic_jax.cli import checkpoints, glms
from eaic_jax.cli.output import Format, FormatOption, show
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


app.command()(checkpoints.audit)
app.command()(checkpoints.diff)
app.command()(glms.glm)
app.command()(glms.compare)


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
    show(result, style)
    for name, plotted in result.plots().items():
        plot(plotted).savefig(out / f"{name}.png")
    print(f"Wrote {', '.join(f'{name}.png' for name in result.plots())} to {out}", file=sys.stderr)


@reproduce.command()
def abalone(style: FormatOption = Format.table) -> None:
    """The paper's first table: lasso, ridge and least squares on Abalone."""
    from eaic_jax.experiments.abalone import reproduce_abalone

    show(reproduce_abalone(), style)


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
    show(result, style)


def main() -> None:
    try:
        app(prog_name="eaic")
    except (EAICError, OSError) as error:
        from eaic_jax.core.display import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


def run() -> None:
    """`main`, for a process that does nothing else."""
    # Imports make many objects and no garbage. Searching them, now and at exit, takes a fifth of a short run.
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()
