"""The chat page: its files, which need no build, and the routes that only it uses."""
