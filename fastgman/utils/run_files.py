"""The names in a run's folder."""

CHECKPOINT, KEPT = "checkpoint.safetensors", "checkpoints"
CONFIG, VERSIONS = "config.json", "versions.json"
METRICS, CURVES = "metrics.jsonl", "curves.png"
PICTURE, GRIDS = "samples.png", "samples"
EVALUATIONS, BEST = "evaluations.jsonl", "best.safetensors"

# A sweep's folder holds these beside its variants' folders.
REPORT, SCORES, GMAM = SWEEP_FILES = "report.html", "scores.csv", "gmam.json"
