"""Plumbing that knows nothing of GANs."""
