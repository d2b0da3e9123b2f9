"""The adapter for Hugging Face transformers. Start at `attach`, in lens.py."""
