"""Pytrees and Flax objects as named tensors, and which of them are parameters."""
