"""Collectors, which run a behavior policy in a batch of environments and return transitions."""
