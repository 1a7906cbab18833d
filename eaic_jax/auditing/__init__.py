"""`audit` and `diff`: how much of a checkpoint is effective, where, and how that changed."""
