"""From an engine's steps to a trace and a decision. It knows no model and no engine."""
