"""How well `ungrounded` finds the answers that their sources do not support."""
