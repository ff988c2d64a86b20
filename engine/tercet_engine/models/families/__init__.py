"""The families that our own decoder computes. Each maps a config to parts from `layers`."""
