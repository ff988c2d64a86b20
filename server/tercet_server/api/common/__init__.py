"""What the APIs share: parsing, request fields, SSE and WebSockets."""
