"""Images: from a file's bytes to embeddings that the decoder takes in place of tokens'."""
