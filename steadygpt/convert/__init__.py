"""Loading models from runs, Hugging Face and nanoGPT, and exporting them to Hugging Face and GGUF."""
