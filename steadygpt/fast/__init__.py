"""All that exists for speed alone. Each path runs the model's own code, or is checked against it and falls back."""
