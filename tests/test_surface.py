"""What programs rely on: the API names, flags and JSON fields that the manual shows.

A release may add to `surface.txt`, and never take from it. After showing a new name in the manual:
UPDATE_SURFACE=1 ./dev test -k surface
"""

import inspect
import json
import os
import re
from pathlib import Path

import gpuyard
from tests.commands import every_command
from tests.nodes import node_file, sliced

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("surface.txt")
STORED = Path(__file__).with_name("stored")
KEYED_BY_DATA = ("unknown", "env", "config")


def names():
    for name in gpuyard.__all__:
        value = getattr(gpuyard, name)
        yield f"api {name}"
        if inspect.isfunction(value):
            for position, parameter in enumerate(inspect.signature(value).parameters.values()):
                place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
                yield f"api {name}({place}: {parameter.name})"
        yield from (f"api {name}.{field}" for field in getattr(value, "__struct_fields__", ()))


def flags():
    for path, command in every_command().items():
        words = " ".join(("gpuyard", *path))
        yield words
        yield from (f"{words} {o}" for p in command.params for o in p.opts if o.startswith("-"))


def paths(value, prefix):
    if isinstance(value, list):
        for item in value:
            yield from paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from () if key in KEYED_BY_DATA else paths(item, f"{prefix}.{key}")


def json_fields(on, folder):
    node, cube = on(node_file(folder, sliced("h100", "3g@4"), "h100")), on("dgx-1")
    node("sim", "load", "0:0", "narrow")
    files = {
        "mig.yaml": "{version: v1, mig-configs: {a: [{devices: [1], mig-enabled: true, "
        "mig-devices: {3g: 1}}]}}",
        "jobs.yaml": "{version: v1, workloads: [{name: a, memory: 1G}]}",
        "up.yaml": "{version: v1, workloads: [{name: a, memory: 1G, command: [env]}]}",
        "traffic": "src dst bytes\n0 7 1000\n",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    recording = STORED / "recording.jsonl"
    results = {
        "status": node.json("status"),
        "dmon": node.json("dmon", "-c", "1", "-i", "1"),
        "report": node.json("report", recording),
        "report-dir": node.json("report", STORED / "history"),
        "report-two": dict.fromkeys(node.json("report", recording, recording)),
        "mig-list": node.json("mig", "list"),
        "mig-profiles": node.json("mig", "profiles"),
        "mig-plan": node.json("mig", "plan", "-f", folder / "mig.yaml"),
        "fit": node.json("fit", folder / "jobs.yaml"),
        "up": cube.json("up", folder / "up.yaml", "--soft", "--dry-run"),
        "queue": node.json("queue"),
        "report-leases": node.json("report", STORED / "history-leases"),
        "doctor": node.json("doctor"),
        "topo": cube.json("topo"),
        "tune": cube.json("tune", "--traffic", folder / "traffic"),
        "run": json.loads(node("run", "--dry-run", "--json", "--mem", "1G", "true").stdout),
        "slurm-gres": node.json("slurm", "gres"),
        "mig-apply": node.json("mig", "apply", "-f", folder / "mig.yaml"),
    }
    return [path for name, result in results.items() for path in paths(result, f"json {name} ")]


def shown_by_the_manual(lines):
    """The lines whose last name is a whole word of the manual's code. Its prose does not count."""
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`\n]+`", manual))
    words = set(re.findall(r"[\w-]+", code))
    return {line for line in lines if re.findall(r"[\w-]+", line)[-1] in words}


def test_the_manual_shows_every_pinned_name():
    pinned = set(PINNED.read_text().splitlines())
    assert sorted(pinned - shown_by_the_manual(pinned)) == [], "promised, and no longer shown"


def test_the_product_has_what_is_pinned_and_what_the_manual_shows_is_pinned(on, tmp_path):
    now = {*names(), *flags(), *json_fields(on, tmp_path)}
    pinned = set(PINNED.read_text().splitlines())
    assert sorted(pinned - now) == [], "released, and now gone"
    new = shown_by_the_manual(now) - pinned
    if os.environ.get("UPDATE_SURFACE"):
        PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned | new)))
    else:
        assert sorted(new) == [], "shown by the manual: pin it"
