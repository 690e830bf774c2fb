"""What the ranks of one run exchange, inside a step and between steps."""
