"""The parts of a grounding's fit that run no model."""
