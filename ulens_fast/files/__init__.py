"""Reading what users write, and storing what they keep."""
