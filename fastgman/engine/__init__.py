"""The fused step, its players, the choice of kernels, and graph capture."""
