"""The commands of mig-parted, with its flags and environment variables; and `plan`."""

from typing import TYPE_CHECKING, Any

import click

from gpuyard.cli.mig.changing import (
    Decorator,
    change_options,
    changeable_node,
    run_change,
    stacked,
    warnings_of,
)
from gpuyard.cli.options import TIME_LIMIT, chosen_node, json_option
from gpuyard.formats.file_kinds import CHECKPOINT, STANDARD_CONFIGS
from gpuyard.host.files import read_text, require_replaceable, write_whole
from gpuyard.model.errors import GpuyardError
from gpuyard.ui.terminal import host_label, say, show, show_json

if TYPE_CHECKING:
    from gpuyard.driver.node import Node
    from gpuyard.mig.config.hooks import Hooks
    from gpuyard.mig.config.parse import Config


def _option(short: str, name: str, help: str, variable: str = "", **more: Any) -> Decorator:
    envvar = f"MIG_PARTED_{variable or name.upper().replace('-', '_')}"
    return click.option(short, f"--{name}", envvar=envvar, show_envvar=True, help=help, **more)


_mode_only = _option("-m", "mode-only", "Only the MIG mode.", "MODE_CHANGE_ONLY", is_flag=True)
_config = stacked(
    [
        _option("-f", "config-file", "A config or ConfigMap; - is stdin.", required=True),
        _option("-c", "selected-config", "Its label, if the file has several."),
        _mode_only,
    ]
)
_checkpoint = _option("-f", "checkpoint-file", "The checkpoint.", required=True)
_format = _option(
    "-o", "output-format", "The format.", type=click.Choice(["yaml", "json"]), default="yaml"
)
_hooks = stacked(
    [
        _option("-k", "hooks-file", "Commands to run around the change."),
        click.option(
            "--hook-timeout", type=TIME_LIMIT, default="120s", show_default=True, help="For each."
        ),
        click.option("--run-hooks", is_flag=True, help="Run them on a simulated node too."),
    ]
)


def _read_config(file: str, label: str | None, node: "Node | None") -> "Config":
    from gpuyard.mig.config.config_goal import passed_over
    from gpuyard.mig.config.parse import read_config

    config = read_config(read_text(file), "standard input" if file == "-" else file, label or None)
    if node:
        for note in passed_over(config, node.gpus()):
            say(f"warning: {note}")
    return config


def _read_hooks(node: "Node", how: dict[str, Any], **known: str) -> "Hooks":
    """Takes the hook options out of `how`. Hooks see the command's MIG_PARTED_* values."""
    from gpuyard.mig.config.hooks import Hooks, read_hooks, require_runnable

    file, timeout_s, run = (how.pop(name) for name in ("hooks_file", "hook_timeout", "run_hooks"))
    if not file:
        return Hooks()
    stages = read_hooks(read_text(file), file)
    if runs := run or not node.host.simulated:
        require_runnable(stages, file)
    ctx = click.get_current_context()
    values = {str(p.envvar): ctx.params[p.name] for p in ctx.command.params if p.envvar and p.name}
    env = {k: str(v).lower() if isinstance(v, bool) else v or "" for k, v in values.items()}
    return Hooks(
        stages=stages,
        env=env | known,
        timeout_s=timeout_s,
        listed_only=not runs,
        show_output=bool(ctx.parent and ctx.parent.params["debug"]),
    )


def _config_text(config: dict[str, Any], as_json: bool, node: "Node") -> str:
    import json

    from gpuyard.mig.config.export import as_yaml

    if as_json:
        return json.dumps(config, indent=2) + "\n"
    return f"# {host_label(node.host)}\n{as_yaml(config)}"


@click.command(epilog="Example: gpuyard mig plan -f config.yaml -c all-balanced")
@_config
@click.option("--ignore-leases", is_flag=True, help="Treat a leased, idle slice as free.")
@json_option
def plan(
    config_file: str, selected_config: str, mode_only: bool, ignore_leases: bool, as_json: bool
) -> None:
    """Show what `apply` would do. Exit 1 if a job is in the way."""
    from gpuyard.mig.apply.change import preview
    from gpuyard.mig.config.config_goal import config_goal
    from gpuyard.mig.plan.refusals import blocked_by_jobs
    from gpuyard.mig.plan_view import plan_json, plan_view

    node = chosen_node()
    goal = config_goal(_read_config(config_file, selected_config, node), mode_only)
    planned, notes = preview(node, goal, ignore_leases)
    warnings = warnings_of(node, planned) + notes
    if as_json:
        show_json({"simulated": node.host.simulated, **plan_json(planned), "warnings": warnings})
    else:
        show(host_label(node.host), plan_view(planned))
        for warning in warnings:
            say(f"warning: {warning}")
    if planned.busy:
        raise GpuyardError(f"{blocked_by_jobs(planned).reason}\n`apply --drain` waits for that.")


@click.command(epilog="Example: sudo gpuyard mig apply -f config.yaml -c all-balanced --wait 1h")
@_config
@_option("-s", "skip-reset", "As --leave-pending.", is_flag=True)
@click.option(
    "--drain",
    "drains",
    is_flag=True,
    help="Start no job on what will go, and change each GPU once it is free. --wait bounds it.",
)
@_hooks
@change_options
def apply(
    config_file: str, selected_config: str, mode_only: bool, skip_reset: bool, **how: Any
) -> None:
    """Change what differs from a config: all of it or none."""
    from gpuyard.mig.config.config_goal import config_goal

    node = changeable_node()
    config = _read_config(config_file, selected_config, node)
    goal = config_goal(config, mode_only)
    hooks = _read_hooks(node, how, MIG_PARTED_SELECTED_CONFIG=config.label)
    done = "MIG configuration applied successfully"
    how["leave_pending"] |= skip_reset
    run_change(node, goal, done, hooks=hooks, reset=True, adopts=not mode_only, **how)


@click.command("assert", epilog="Example: gpuyard mig assert -f config.yaml -c all-disabled")
@_config
@_option("-a", "valid-config", "Check only the file; needs no GPU.", is_flag=True)
@json_option
def assert_(
    config_file: str, selected_config: str, mode_only: bool, valid_config: bool, as_json: bool
) -> None:
    """Check the GPUs that a config names; exit 1 if they differ."""
    from gpuyard.mig.config.config_goal import differences

    node = chosen_node()
    config = _read_config(config_file, selected_config, None if valid_config else node)
    found = [] if valid_config else differences(config, node.gpus(), mode_only)
    if as_json:
        show_json({"simulated": node.host.simulated, "holds": not found, "differences": found})
    elif valid_config:
        print("Selected MIG configuration is valid")
    elif not found:
        say(f"node: {host_label(node.host)}")
        what = "mode settings from configuration" if mode_only else "configuration"
        print(f"Selected MIG {what} currently applied")
    if found:
        heading = f"{config.label} is not applied on {host_label(node.host)}:"
        raise GpuyardError("\n  ".join([heading, *found]))


@click.command(epilog="Example: gpuyard mig export > config.yaml")
@_format
@_option("-l", "config-label", "The config's label.", default="current")
@json_option
def export(output_format: str, config_label: str, as_json: bool) -> None:
    """Print the present layout as a config."""
    from gpuyard.mig.config.export import exported, present_layouts

    node = chosen_node()
    gpus = node.gpus()
    layouts, notes = present_layouts(gpus)
    for note in notes:
        say(f"warning: {note}")
    config = exported(gpus, layouts, config_label)
    print(_config_text(config, as_json or output_format == "json", node), end="")


@click.command("generate-config", epilog="Example: gpuyard mig generate-config -f config.yaml")
@_option("-f", "output-file", "Write here, not to stdout.")
@_format
@json_option
def generate_config(output_file: str | None, output_format: str, as_json: bool) -> None:
    """Print the standard configs for this node's GPUs."""
    from gpuyard.mig.config.export import generated

    node = chosen_node()
    text = _config_text(generated(node.gpus()), as_json or output_format == "json", node)
    if output_file and output_file != "-":
        require_replaceable(output_file, STANDARD_CONFIGS)
        write_whole(output_file, text)
    else:
        print(text, end="")


@click.command(epilog="Example: sudo gpuyard mig checkpoint -f before.json")
@_checkpoint
def checkpoint(checkpoint_file: str) -> None:
    """Save every mode, instance and placement."""
    from gpuyard.mig.config.checkpoint import checkpoint_of, write_checkpoint

    node = chosen_node()
    say(f"node: {host_label(node.host)}")
    text = write_checkpoint(checkpoint_of(node.gpus()))
    if checkpoint_file == "-":
        print(text, end="")
    else:
        require_replaceable(checkpoint_file, CHECKPOINT)
        write_whole(checkpoint_file, text)
        print("MIG configuration checkpointed successfully")


@click.command(epilog="Example: sudo gpuyard mig restore -f before.json")
@_checkpoint
@_mode_only
@_hooks
@change_options
def restore(checkpoint_file: str, mode_only: bool, **how: Any) -> None:
    """Return to a checkpoint, changing only what differs."""
    from gpuyard.mig.config.checkpoint import checkpoint_goal, read_checkpoint

    node = changeable_node()
    goal = checkpoint_goal(read_checkpoint(read_text(checkpoint_file), checkpoint_file), mode_only)
    hooks = _read_hooks(node, how)
    done = "MIG configuration restored successfully"
    run_change(node, goal, done, hooks=hooks, adopts=not mode_only, **how)


COMMANDS = (plan, apply, assert_, export, generate_config, checkpoint, restore)
