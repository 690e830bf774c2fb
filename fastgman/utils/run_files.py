"""The names in a run's folder."""

CHECKPOINT, KEPT = "checkpoint.safetensors", "checkpoints"
CONFIG, VERSIONS, RECIPE = "config.json", "versions.json", "resume.json"
METRICS, CURVES, EVENTS = "metrics.jsonl", "curves.png", "tensorboard"
PICTURE, GRIDS = "samples.png", "samples"
EVALUATIONS, BEST = "evaluations.jsonl", "best.safetensors"

# A sweep's folder holds these beside its variants' folders.
REPORT, SCORES, GMAM = SWEEP_FILES = "report.html", "scores.csv", "gmam.json"
