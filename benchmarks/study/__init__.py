"""Which criterion picks the network that generalizes."""
