"""The terms of a log-likelihood, as pure functions of a batch and a model's output."""

from typing import Any

import jax
import jax.numpy as jnp

from eaic_jax.core.batch import Batch, spread, without_ones
from eaic_jax.core.errors import EAICError
from eaic_jax.core.family import Family
from eaic_jax.core.model import Model, as_model
from eaic_jax.likelihood import dispersions


def _advice(family: Family, given: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if family.labels and given == wanted:
        return "If y is one-hot, give y.argmax(-1). If the model has one logit, use family='binomial'."
    if not family.vector_output and without_ones(given[:-1]) == without_ones(wanted):
        return "For a logit per class, use family='categorical'. Otherwise give the model one output."
    return "Reshape the output or y: they are never broadcast against each other."


def output_shape(family: Family, output: Any, batch: Batch) -> tuple[int, ...]:
    """The shape of eta. The output may differ from it only by axes of length 1."""
    if not hasattr(output, "shape"):
        raise EAICError(
            f"The model returned a {type(output).__name__}, not an array. Pick out the linear predictor "
            "or the logits, with call= for a Flax model."
        )
    given, wanted = tuple(output.shape), tuple(batch.y.shape)
    vector = given[-1:] if family.vector_output else ()
    if without_ones(given) != without_ones(wanted + vector) or (family.labels and vector in ((), (1,))):
        needs = "that shape and one more axis" if family.vector_output else "the same shape"
        raise EAICError(
            f"For a batch where y has shape {wanted}, the model's output has shape {given}, but the "
            f"{family.name} family needs {needs}. {_advice(family, given, wanted)}"
        )
    if batch.offset is not None and batch.offset.shape != wanted + vector:
        raise EAICError(f"offset has shape {batch.offset.shape}, but must match the output's {wanted + vector}.")
    return wanted + vector


def predictor(family: Family, output: Any, batch: Batch) -> jax.Array:
    """eta: the output plus the offset, at the precision of y, and 0 where there is no observation.

    Masking here as well as in the terms keeps a NaN at a padded position out of the gradient.
    """
    shape = output_shape(family, output, batch)
    eta = output.reshape(shape).astype(jnp.promote_types(batch.y.dtype, jnp.float32))
    if batch.offset is not None:
        eta += batch.offset
    live = batch.weights > 0
    return jnp.where(live[..., None] if family.vector_output else live, eta, 0)


def at_dispersion(family: Family, dispersion: Any) -> Family:
    """Only a coupled family's loss needs it."""
    return family.with_dispersion(dispersion) if family.coupled else family


def given_trials(family: Family, batch: Batch) -> Family:
    return family if batch.trials is None else family.with_trials(batch.trials)


def _observed(family: Family, values: jax.Array, batch: Batch, factor: Any) -> jax.Array:
    if jnp.shape(values) != batch.y.shape:
        raise EAICError(
            f"The {family.name} family gave values of shape {jnp.shape(values)} for y of shape "
            f"{batch.y.shape}. It must give one value per observation, without summing."
        )
    return jnp.where(batch.weights > 0, factor * values, 0)


def losses(family: Family, eta: jax.Array, batch: Batch) -> jax.Array:
    """A coupled family takes the dispersion that is best for this batch."""
    if family.coupled:
        family = family.with_dispersion(dispersions.coupled(family, batch.y, eta, batch.weights))
    return _observed(family, given_trials(family, batch).loss(batch.y, eta), batch, batch.weights)


def measures(family: Family, eta: jax.Array, batch: Batch) -> jax.Array:
    return _observed(family, given_trials(family, batch).measure(batch.y, eta), batch, batch.weights)


def spread_out(family: Family, batch: Batch) -> Any:
    """The observations that have a density, so that a dispersion's logarithm enters for them."""
    return (batch.weights > 0) & ~family.is_atom(batch.y)


def constants(family: Family, batch: Batch) -> jax.Array:
    constant = given_trials(family, batch).constant(batch.y)
    if family.dispersion_power:  # A weight divides the dispersion.
        constant += family.dispersion_power * jnp.log(batch.weights)
        return _observed(family, constant, batch, spread_out(family, batch))
    return _observed(family, constant, batch, batch.weights)


def precisions(family: Family, batch: Batch) -> jax.Array:
    return jnp.where(spread_out(family, batch), batch.weights * family.unit(batch.y), 0)


def best_dispersion(family: Family, loss: Any, n: Any) -> Any:
    """But for any remainder."""
    return loss / (family.dispersion_power * n) if family.dispersion_power else 1.0


def combine(family: Family, constant: Any, loss: Any, n: Any, dispersion: Any, log: Any) -> Any:
    """The log-likelihood of n observations, from the sums of their constants and losses, but for any remainder."""
    if not family.dispersion_power:
        return constant - loss
    return constant - loss / dispersion - family.dispersion_power * n * log(dispersion)


def log_likelihood(
    model: Model, x: Any, y: Any, weights: Any = None, offset: Any = None, dispersion: Any = None, trials: Any = None
) -> jax.Array:
    """The log-likelihood of each observation, shaped like y, and 0 where the weight is.

    With `dispersion=None`, a family that has one takes the value that maximizes the likelihood of these
    observations. A traced call can check shapes but not values, so a response outside the support gives NaN
    or a meaningless number.
    """
    family = as_model(model).family
    y = jnp.asarray(y, float)

    def like_y(name: str, values: Any) -> Any:
        return None if values is None else spread(name, jnp.asarray(values, float), y.shape)

    weights = like_y("weights", 1 if weights is None else weights)
    batch = Batch(x, y, weights, like_y("offset", offset), like_y("trials", trials))
    if dispersion is not None and not family.dispersions:
        raise EAICError(f"The {family.name} family has no dispersion. Leave dispersion= out.")
    return pointwise(family, jnp.asarray(model.predict(x)), batch, dispersion)


def pointwise(family: Family, output: jax.Array, batch: Batch, dispersion: Any) -> jax.Array:
    """Each observation's log-likelihood. With no dispersion, at the best one for this batch."""
    if dispersion is not None and family.coupled:
        family = family.with_dispersion(jnp.asarray(dispersion, float))
    loss = losses(family, predictor(family, output, batch), batch)
    observed, constant = spread_out(family, batch).astype(batch.y.dtype), constants(family, batch)
    if family.has_remainder:
        given = precisions(family, batch), observed
        if dispersion is None:
            dispersion = dispersions.with_remainder(family, *jax.lax.stop_gradient((loss.sum(), *given)))
        constant += dispersions.remainders(family, *given, dispersion)
    elif dispersion is None:
        dispersion = best_dispersion(family, loss.sum(), observed.sum())
    return combine(family, constant, loss, observed, dispersion, jnp.log)
