"""The few sentences that an audit leads with."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from eaic_jax.auditing.views import View
from eaic_jax.core.display import shortened
from eaic_jax.tensors.selection import components

CAVEAT = "A small weight is not proven useless. eaic.sweep measures what pruning costs on your data."
_NOTABLE_SHARE = 0.001
_NOTABLE_SIZE = 2**12
_NOTABLE_SIGMA = 0.85


def _too_small(view: View) -> np.ndarray:
    """Rows whose shares mean little, such as a lone bias."""
    return view["k"] < min(_NOTABLE_SHARE * view["k"].sum(), _NOTABLE_SIZE)


def leading(view: View, values: np.ndarray, most: int) -> np.ndarray:
    """The rows with the largest values, of those large enough to matter."""
    return np.lexsort((-np.nan_to_num(values), _too_small(view)))[:most]


def _sets_sigma(total: View, tensors: View) -> Iterator[str]:
    k, shares = total["k"][0], np.nan_to_num(tensors["variance_share"])
    rest = k - tensors["k"]
    # The others' root mean square about the pooled mean, as a share of sigma.
    without = np.where(rest > k / 2, np.sqrt(np.maximum(1 - shares, 0) * k / np.maximum(rest, 1)), 1)
    if total["sigma"][0] and without[top := without.argmin()] < _NOTABLE_SIGMA:
        yield (
            f"{shortened(tensors['tensor'][top], 60)} sets sigma, with {tensors['k'][top] / k:.1%} of the parameters "
            f"and {shares[top]:.1%} of the variance. Excluded, it would leave sigma and h at least "
            f"{1 - without[top]:.0%} lower."
        )


def audit_findings(at: str, total: View, layers: View, tensors: View) -> Iterator[str]:
    """From views at one threshold."""
    k, below, gaussian, zeros = (total[name][0] for name in ("k", "below_share", "gaussian_share", "zeros"))
    reference = f" (a Gaussian: {gaussian:.1%})" if np.isfinite(gaussian) else ""
    yield f"At {at}, k_eff is {total['k_eff'][0]:,}: {below:.1%} lie at or below h{reference}."
    if zeros >= _NOTABLE_SHARE * k:
        yield f"{zeros:,} parameters ({zeros / k:.1%}) are exactly zero."
    yield from _sets_sigma(total, tensors)
    sparsest = [i for i in leading(layers, layers["below_share"], 3) if layers["below_share"][i] > below]
    if sparsest := [i for i in sparsest if not _too_small(layers)[i]]:
        listed = ", ".join(f"{shortened(layers['layer'][i], 40)} ({layers['below_share'][i]:.1%})" for i in sparsest)
        yield f"The sparsest {'layers are' if len(sparsest) > 1 else 'layer is'} {listed}."
    if "rows" in total:
        rows, columns = (f"{total[f'{axis}_below'][0]:,} of {total[axis][0]:,} {axis}" for axis in ("rows", "columns"))
        yield f"{rows} and {columns} lie wholly at or below h."


def left_out(excluded: Mapping[str, str]) -> Iterator[str]:
    """A line for each reason, with its names in as few patterns as will fit."""
    by_reason = defaultdict(list)
    for name, reason in excluded.items():
        by_reason["tied copy" if reason.startswith("tied") else reason].append(name)
    for reason, names in by_reason.items():
        forms = (names, [re.sub(r"\b\d+\b", "*", n) for n in names], [f"*.{components(n)[-1]}" for n in names])
        patterns = next((list(Counter(form)) for form in forms if len(set(form)) <= 3), [names[0], "..."])
        yield f"Left out, {reason} ({len(names):,}): {', '.join(shortened(pattern, 48) for pattern in patterns)}"
