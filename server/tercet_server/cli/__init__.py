"""The `tercet` command, its settings, and the process that it runs."""

from tercet_server.cli.commands import main as main
