import os


def test_the_demo_runs_the_whole_loop_and_leaves_nothing(on, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    environment = os.environ | {"TMPDIR": str(scratch), "CUDA_VISIBLE_DEVICES": "MIG-elsewhere"}
    demo = on(None).spawn("demo", cwd=scratch, env=environment)
    assert demo.returncode == 0, demo.stderr
    steps = (
        "simulated",
        "narrow",
        "Smallest slice",
        "applied successfully",
        "Better mapping found!",
    )
    assert all(step in demo.stdout for step in steps)
    assert "a one-block job runs on 0:" in demo.stderr
    assert list(scratch.iterdir()) == []
    assert not (tmp_path / "state").exists()
