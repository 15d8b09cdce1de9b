"""Muon, AdamW, the guarded optimizer step, and LoRA."""
