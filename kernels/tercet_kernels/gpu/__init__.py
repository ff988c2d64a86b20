"""The `triton` back end: Triton kernels and cuBLAS, replayed as CUDA graphs over fixed buffers."""
