"""A run's folder: starting, resuming, planning, signals, metrics, provenance and results."""
