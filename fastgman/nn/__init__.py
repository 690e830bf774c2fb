"""The fused discriminators as an ordinary module, for a training loop of your own."""

from .bank import DiscriminatorBank

__all__ = ["DiscriminatorBank"]
