"""The chat page: its files, which need no build, and the one route that feeds its status panel."""
