"""Checkpoints, adapters, and weights from and to other formats."""
