"""Embedders and rerankers: an encoder, and the modules that follow it."""
