"""Generalized linear models: from a formula and a table to a fitted Model."""
