"""Deciding whether a response is right. Start at `grade`, in graders.py."""
