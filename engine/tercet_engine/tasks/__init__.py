"""What a model does with a request: generation, embedding and reranking."""
