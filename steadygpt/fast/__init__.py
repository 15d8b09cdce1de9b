"""The fast paths. Each one either runs model.py's own code, or is checked against it and falls back if they differ."""
