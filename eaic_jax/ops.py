"""Pure functions, for use inside your own jit, vmap, grad and scan."""

from eaic_jax.counting.traced import k_eff, sigma
from eaic_jax.likelihood.terms import log_likelihood

__all__ = ["k_eff", "log_likelihood", "sigma"]
