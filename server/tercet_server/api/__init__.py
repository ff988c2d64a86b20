"""The routes. Each API parses its request into a `GenerationInput`, and renders the pieces."""
