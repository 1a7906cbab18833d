"""From an NNX module, a Linen module or a function to a Model."""

from eaic_jax.likelihood import families as families  # Gives the built-in families their names.
