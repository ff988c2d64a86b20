"""The stages of `python -m bench.gpu_check` that measure, and the packages that it carries."""
