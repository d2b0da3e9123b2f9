"""Triton kernels. This folder is installed as `ulens_fast.triton_kernels`."""
