"""Choosing between each op's Triton kernel and its torch twin."""
