"""GGUF, the format of llama.cpp, restated as the transformers checkpoint that it was made from."""
