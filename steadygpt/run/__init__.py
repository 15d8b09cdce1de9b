"""A run's folder: starting and resuming it, its checkpoints, its metrics and its code snapshot."""
