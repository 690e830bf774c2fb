"""The Trainer, its fit loop, and sweeps."""
