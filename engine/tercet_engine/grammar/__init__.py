"""Structured output with llguidance: a grammar is written, compiled, and applied at each step."""
