"""The `reference` back end: plain PyTorch on any device. The others are tested against it."""
