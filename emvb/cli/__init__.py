"""The `emvb` command. Each command imports what it needs, so that `--help` starts at once."""

from emvb.cli.commands import main

__all__ = ["main"]
