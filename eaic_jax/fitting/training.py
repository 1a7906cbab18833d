"""`train`: a population over penalties x seeds."""

from collections.abc import Callable, Iterable, Mapping

import jax
import optax

from eaic_jax.core.data import Data, as_data
from eaic_jax.core.files import Location
from eaic_jax.core.model import Model
from eaic_jax.core.penalty import Penalty
from eaic_jax.fitting.members import make_entries
from eaic_jax.fitting.population import Population
from eaic_jax.fitting.trainer import Settings, train_entries


def train(
    make_model: Callable[[jax.Array], Model] | Model,
    data: Data,
    *,
    optimizer: optax.GradientTransformation | None = None,
    penalties: Iterable[Penalty | None] | Mapping[str, Penalty | None] | Penalty | None = None,
    seeds: Iterable[int] = (0,),
    epochs: int = 20,
    batch_size: int | None = None,
    r: float | None = None,
    h: float | None = None,
    group_size: int | None = None,
    checkpoint: Location | None = None,
) -> Population:
    """Train a model for each penalty and seed, minimizing `deviance / (2 n) + penalty`.

    That is the mean cross-entropy, or half the mean squared error, plus the penalty. A member that diverges is
    flagged, and the others go on.

    Args:
        make_model: A function from a random key to an untrained Model, or a Model to go on from.
        optimizer: Any Optax optimizer. The default is `optax.adam(1e-3)`.
        penalties: Penalties, with None for no penalty, or a mapping from your own names to them.
        seeds: Each sets a member's first weights, the order of its batches and its dropout.
        batch_size: The most rows in a batch, 128 by default. A loader's batches are used as they come.
        r: The threshold for k_eff in the history, 0.1 by default; or give `h`.
        group_size: The most members to stack under vmap. By default 1 on a CPU, where each core takes a
            member, and on an accelerator as many as fit in its memory.
        checkpoint: A folder in which to keep the run's state. The same call then goes on from where it stopped, to
            the models of an unbroken run. With more `epochs`, it goes on further.
    """
    data, settings = as_data(data), Settings.checked(optimizer, epochs, batch_size, r, h, group_size, checkpoint)
    return train_entries(make_entries(make_model, penalties, seeds), data, settings)
