"""Connections, access control, request bodies and errors, below any one API."""
