"""Refusing scores that aren't about the same thing, or putting them on one scale where that can be done."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from eaic_jax.core.errors import EAICError
from eaic_jax.core.score import Score

_ADVICE = {
    "number of observations": "Missing values can leave models on different rows, and grouped binomial data has fewer "
    "rows than ungrouped. Give glm all the formulas at once to fit them on the same rows.",
    "different rows": "Give glm all the formulas at once to fit them on the same rows.",
    "response": "Model counts with an exposure, not rates with weights. A transformed response is corrected for "
    "only in a formula given to glm, and only if it is a function of one column with a finite slope of one sign.",
}


def on_columns_scale(score: Score) -> Score:
    """The density of the column itself, for a model of a function of it."""
    transform = score.origin and score.origin.transform
    if not transform or score.pointwise is None:
        return score
    return dataclasses.replace(
        score,
        log_likelihood=score.log_likelihood + float(transform.log_slopes.sum()),
        pointwise=score.pointwise + transform.log_slopes,
        observations=transform.observations,
    )


def _difference(first: Score, other: Score) -> str | None:
    if first.observations is None or other.observations is None:
        differ = first.n and other.n and first.n != other.n
        return f"the number of observations differs (n = {first.n:,} and n = {other.n:,})" if differ else None
    if first.n == other.n and first.origin and other.origin and first.origin.has_other_rows(other.origin):
        return "they were fitted on different rows of the table, though on as many"
    if difference := first.observations.difference(other.observations):
        return difference
    if first.kind != other.kind:
        return f"one has {first.kind} and the other {other.kind} ({first.family} and {other.family})"
    return None


def refuse_unlike(firsts: dict[Any, tuple[str, Score]], name: str, score: Score) -> None:
    """Against the first of each sort, since a score from `from_values` says too little to stand for the rest.

    `firsts` keeps those from call to call.
    """
    for first, earlier in firsts.values():
        if _difference(earlier, score) and (cause := _difference(*map(on_columns_scale, (earlier, score)))):
            advice = next((f" {text}" for words, text in _ADVICE.items() if words in cause), "")
            raise EAICError(
                f"{first!r} and {name!r} can't be compared: {cause}. Criteria compare models of the "
                f"same observations, with the same response, weights and kind of likelihood.{advice}"
            )
    sort = score.observations is None, score.n is None, bool(score.origin and score.origin.rows)
    firsts.setdefault(sort, (name, score))


def to_correct(scores: Mapping[str, Score]) -> list[str]:
    """The models of a transformed response, unless all have the same one."""
    responses = {score.observations.response for score in scores.values() if score.observations}
    return [name for name, s in scores.items() if s.origin and s.origin.transform] if len(responses) > 1 else []
