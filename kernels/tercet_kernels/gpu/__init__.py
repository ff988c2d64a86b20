"""The `triton` backend: Triton kernels and cuBLAS, replayed as CUDA graphs over fixed buffers."""
