"""Checkpoint files and folders as tensors that are read on demand. Nothing in a file is ever executed."""
