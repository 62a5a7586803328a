"""What `fit` says of a slip in the workloads file, and of a plan that leaves room unused."""

import pytest

from tests.nodes import recording, workloads_file


@pytest.mark.parametrize(
    ("keys", "code", "advice"),
    [
        ("memory: 1G, port: 80, command: [echo, {port}]", 2, 'in quotes, as in "{port}"'),
        ("memory: 1G, env: {N: {replica}}", 2, "env: put text with braces"),
        ("memory: 1G, env: [A=1]", 2, "env has names with values"),
        ("memory: 300G", 1, "and 132 SMs.\nAsk for less"),
        ("profile: 1g.5gb", 2, "1g.18gb"),
    ],
)
def test_a_refusal_says_what_to_write(on, tmp_path, keys, code, advice):
    file = tmp_path / "workloads.yaml"
    file.write_text(f"version: v1\nworkloads:\n- {{name: a, {keys}}}\n")
    assert advice in on("h200")("fit", "--soft", file, code=code).stderr


def test_a_note_says_when_crowding_costs_gpus(on, tmp_path):
    recording(tmp_path / "job.jsonl", ["one-block"] * 9, sm_active=0.03)

    def notes(limit):
        keys = {"recording": "job.jsonl", "replicas": 8, "max-slowdown": limit}
        plan = on("dgx-h100").json("fit", "--soft", workloads_file(tmp_path, a=keys))
        return [note for note in plan["notes"] if "max-slowdown" in note]

    assert "saves at least 1 GPU" in notes(1.5)[0]
    assert notes(2.2) == []
