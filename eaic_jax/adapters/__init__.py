"""From an NNX module, a Linen module or a function to a Model."""
