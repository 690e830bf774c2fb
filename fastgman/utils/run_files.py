"""The names in a run's folder."""

CHECKPOINT, KEPT = "checkpoint.safetensors", "checkpoints"
CONFIG, VERSIONS = "config.json", "versions.json"
METRICS, CURVES = "metrics.jsonl", "curves.png"
PICTURE, GRIDS = "samples.png", "samples"
EVALUATIONS, BEST = "evaluations.jsonl", "best.safetensors"
