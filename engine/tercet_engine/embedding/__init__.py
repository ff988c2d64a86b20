"""Embedding models. They share the bridge and the step loop with those that generate."""
