"""Penalties and training."""
