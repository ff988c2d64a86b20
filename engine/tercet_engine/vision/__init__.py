"""Images: from a file's bytes to rows that the decoder takes in place of tokens."""
