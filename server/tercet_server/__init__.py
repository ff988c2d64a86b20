"""Sockets, wire formats and text. Run it with `tercet serve`, or give `app` to Hypercorn."""

from tercet_server.cli.serve import HypercornApp

app = HypercornApp()
"""For `hypercorn -k trio tercet_server:app`. Its settings come from the environment."""

__all__ = ["app"]
