"""Measuring a model: cross-entropy, bits per byte and tasks."""
