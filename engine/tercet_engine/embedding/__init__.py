"""Embedders and rerankers. They share the bridge and the step loop with models that generate."""
