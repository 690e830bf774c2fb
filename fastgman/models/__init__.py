"""The networks: their layer tables, plain modules and named state."""
