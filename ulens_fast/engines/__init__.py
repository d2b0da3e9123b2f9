"""Adapters that feed an engine's steps to the kernel and to the scoring rule."""
