"""Triton kernels for CUDA. Each is imported only where it is used, as Triton may be absent."""
