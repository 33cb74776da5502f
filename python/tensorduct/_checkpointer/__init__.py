"""A run's checkpoints in one folder."""
