"""Benchmarks, and the GPU check."""
