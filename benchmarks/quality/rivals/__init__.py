"""Methods that need more than the pass that produced the answer. Higher means more likely wrong.

Each module's docstring says where it departs from the original.
"""
