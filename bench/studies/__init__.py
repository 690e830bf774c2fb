"""Experiments on what fastgman learns. Each is one command, resumes when run again, and writes its results as JSON."""
