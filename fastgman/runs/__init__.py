"""Runs out: checkpoints, the run folder, sampling and pictures."""
