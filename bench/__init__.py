"""Each file here is one benchmark, which `python -m bench NAME` runs."""
