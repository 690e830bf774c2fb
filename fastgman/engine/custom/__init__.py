"""Users' own modules inside the fused step."""
