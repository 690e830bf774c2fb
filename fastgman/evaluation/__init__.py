"""Judging and comparing runs: GMAM, quality scores, sweeps and their report."""
