"""The drafters of speculative decoding."""
