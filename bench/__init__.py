"""Benchmarks and the soak test, plus the HTTP client and server launcher that the tests share."""
