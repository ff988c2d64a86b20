"""OpenAI's API: chat completions, text completions, embeddings and Responses."""
