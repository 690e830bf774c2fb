"""What makes the twins fast on oneDNN."""
