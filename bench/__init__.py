"""Benchmarks and the soak, with the client and the launcher that the tests share."""
