"""Score, sweep, prune and compare."""
