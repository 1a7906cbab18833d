"""Families, and the log-likelihood of a model on data."""
