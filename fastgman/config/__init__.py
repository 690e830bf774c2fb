"""Settings, presets and their validation. Nothing here imports torch, so `--help` is quick."""
