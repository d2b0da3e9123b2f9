"""What both the kernels and the saved files hold to. Reading a file must not import torch."""

MAX_DIRECTIONS = 32  # of one space; csrc/readout.h has the same
