"""From tensors to sigma and k_eff."""
