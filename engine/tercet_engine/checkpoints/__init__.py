"""Reads files: the Hub, configs, safetensors, GGUF, quantized formats and adapters."""
