"""The demo: L1-penalized networks on Abalone, ranked by EAIC and pruned."""

import dataclasses
from typing import Any

import numpy as np
import optax
import pandas as pd
from flax import nnx

from eaic_jax.adapters.nnx import from_nnx
from eaic_jax.core.data import Data
from eaic_jax.core.display import Result, Table
from eaic_jax.experiments.abalone import read_abalone
from eaic_jax.experiments.networks import MLP
from eaic_jax.fitting.penalties import L1
from eaic_jax.fitting.population import Population
from eaic_jax.fitting.training import train
from eaic_jax.scoring.comparison import compare
from eaic_jax.scoring.ranking import Comparison
from eaic_jax.scoring.sweep_results import Sweeps
from eaic_jax.scoring.sweeping import sweep

STRENGTHS = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
SEEDS = (0, 1)
EPOCHS = 200
_TRAINING_ROWS = 3343
_BATCH_SIZE = 128
_PICKS = ("safe", "lowest")
_FIELDS = ("h", "k_eff", "test_mse")
_TOO_WIDE = ("k", "h", "log_likelihood", "test_loss")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Demo(Result):
    population: Population
    comparison: Comparison
    sweeps: Sweeps

    def plots(self) -> dict[str, Any]:
        """The results worth a picture, by file name."""
        best = self.sweeps[self.comparison.best]
        return {"ranking": self.comparison, "sweep": best, "sweeps": self.sweeps, "training": self.population}

    def to_frame(self) -> pd.DataFrame:
        """The ranking, with each model's safe and lowest thresholds."""
        picks = {
            name: {f"{pick}_{field}": getattr(getattr(swept, pick), field) for pick in _PICKS for field in _FIELDS}
            for name, swept in self.sweeps.items()
        }
        return self.comparison.to_frame().join(pd.DataFrame.from_dict(picks, orient="index"))

    def _tables(self) -> list[Table]:
        ranking, *agreement = self.comparison._tables()
        shown = {name: values for name, values in ranking.columns.items() if name not in _TOO_WIDE}
        swept = self.sweeps[self.comparison.best]
        rows = [swept[0], swept.safe, swept.lowest]
        picks = {field: [getattr(row, field) for row in rows] for field in ("h", "k_eff", "pruned_eaic", "test_mse")}
        errors = ranking.columns["test_mse"]
        verdict = (
            f"EAIC's pick keeps {ranking.columns['k_eff'][0]:,} parameters, and its held-out error is "
            f"{errors[0] / min(errors) - 1:.1%} above the best model's."
        )
        return [
            Table(f"Abalone, {swept.k:,} parameters a model. {ranking.title}", shown, [*ranking.notes, verdict]),
            *agreement,
            Table(f"Pruning {self.comparison.best}", {"pick": ["unpruned", *_PICKS]} | picks, swept.notes),
        ]


def abalone() -> tuple[Data, Data]:
    """A fixed 80/20 split, for predicting rings. The features are standardized on the training rows."""
    table = read_abalone()
    y = table.pop("rings").to_numpy(np.float32)
    x = pd.get_dummies(table, drop_first=True).to_numpy(np.float32)
    training, held_out = np.split(np.random.default_rng(0).permutation(len(y)), [_TRAINING_ROWS])
    x = (x - x[training].mean(axis=0)) / x[training].std(axis=0)
    return Data(x[training], y[training]), Data(x[held_out], y[held_out])


def run_demo() -> Demo:
    data, test = abalone()
    steps = EPOCHS * -(-data.rows // _BATCH_SIZE)
    population = train(
        lambda key: from_nnx(MLP((9, 32, 32, 1), nnx.Rngs(key)), "gaussian"),
        data,
        optimizer=optax.adam(optax.cosine_decay_schedule(1e-2, steps)),
        penalties=[L1(strength) for strength in (0, *STRENGTHS)],
        seeds=SEEDS,
        epochs=EPOCHS,
        batch_size=_BATCH_SIZE,
    )
    return Demo(population, compare(population, data, by="eaic", test=test), sweep(population, data, test=test))
