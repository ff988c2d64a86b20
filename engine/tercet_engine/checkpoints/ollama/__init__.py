"""Reads the models that Ollama has downloaded. Nothing here writes to its folders."""
