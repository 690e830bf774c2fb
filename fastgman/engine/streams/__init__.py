"""Spreading a step over CUDA streams, so that its graph has branches."""
