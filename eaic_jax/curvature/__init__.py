"""From a model and its data to degrees of freedom."""
