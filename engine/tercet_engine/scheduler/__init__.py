"""Who computes what in each step, and in which blocks. No tensors, no Trio and no clock."""
