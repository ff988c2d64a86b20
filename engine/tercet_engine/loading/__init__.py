"""From a model's name to its weights on a device, and the size of its cache. Start at `loader`."""
