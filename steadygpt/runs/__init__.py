"""A run's folder: its configs, starting, resuming, planning, signals, metrics and provenance."""
