"""The tree of commands."""

import click

from gpuyard.cli.main import main


def every_command(command=main, path=()):
    """Each command by the words that name it."""
    found = {path: command}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            found |= every_command(command.get_command(context, name), (*path, name))
    return found
