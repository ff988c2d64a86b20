"""The `reference` backend: plain PyTorch on any device. The others are tested against it."""
