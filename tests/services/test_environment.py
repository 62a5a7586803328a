"""A replica's variables, volumes and flags, as they are written and as each format gets them."""

import json
import subprocess

import pytest
import yaml

from gpuyard.fitting.workload import Workload
from gpuyard.model.errors import BadInput
from gpuyard.services.environment import Filling, read_env_file
from tests.kube.server import Cluster
from tests.nodes import workloads_file


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("a${SET}b", "a{port} ${SET}b"),
        ("${UNSET:-x y}${EMPTY:-z}${EMPTY-w}", "x yz"),
        ("$${SET} $SET $$ ${1}", "${SET} $SET $$ ${1}"),
        ("${UNSET:-log-{replica}}", "log-1"),
        ("${port}-{replica}", "$81-1"),
    ],
)
def test_names_come_from_the_environment_in_one_pass(monkeypatch, tmp_path, written, value):
    monkeypatch.setenv("SET", "{port} ${SET}"), monkeypatch.setenv("EMPTY", "")
    assert Filling(Workload(name="a", env={"V": written}), 1, 81, tmp_path).given_env == {
        "V": value
    }


def test_an_env_file_reads_as_people_save_it(tmp_path):
    text = '\ufeff# keys\r\nexport A=1 # one\r\n\r\nB="two\\nlines"\r\n'
    text += "C = '${A}'\r\nD\r\nE\r\nF=\r\nG=a=b#c"
    (tmp_path / ".env").write_bytes(text.encode())
    read = read_env_file(tmp_path / ".env", {"D": "ours"})
    assert read == {"A": "1", "B": "two\nlines", "C": "${A}", "D": "ours", "F": "", "G": "a=b#c"}


@pytest.mark.parametrize("line", ['B="sesame', "open sesame", "sesame-1", "GPUYARD_SIM=sesame"])
def test_a_bad_line_of_an_env_file_is_named_and_not_shown(tmp_path, line):
    (tmp_path / ".env").write_text(f"A=1\n\n{line}\n")
    with pytest.raises(BadInput, match="line 3") as refused:
        read_env_file(tmp_path / ".env", {})
    assert "sesame" not in str(refused.value)


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"volumes": ["/weights"]}, "is no volume"),
        ({"volumes": [{"source": "a"}]}, "a volume is one text"),
        ({"volumes": ["./absent:/w"]}, "does not exist"),
        ({"volumes": ["/:/w"], "image": None}, "Give it an image"),
        ({"container-args": ["--shm-size 1g"]}, "would be one word"),
        ({"container-args": "--gpus all"}, "Remove --gpus"),
        ({"container-args": "--label 'a"}, "not closed"),
        ({"ready": "http://localhost/health", "port": 80}, "path of a URL"),
        ({"ready": "/health"}, "Give it a port"),
        ({"restart": "sometimes"}, "on-failure, always or no"),
        ({"env": {"A": "${HOME:?needed}"}}, "does not replace"),
        ({"env": {"A": "${UNSET:-${HOME}/x}"}}, "does not replace"),
        ({"env-file": "absent.env"}, "cannot read"),
    ],
)
def test_bad_keys_are_refused_with_advice(on, tmp_path, keys, error):
    file = workloads_file(tmp_path, a={"gpus": 1, "image": "a:1", "command": ["true"]} | keys)
    assert error in on("h200")("up", file, "--dry-run", code=2).stderr


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "sesame")
    (tmp_path / "weights").mkdir()
    (tmp_path / ".env").write_text("TAG=1\nFROM_FILE=yes\nHF_TOKEN=overridden\n")
    keys = {"image": "example.org/server:${TAG}", "port": 8000, "env-file": ".env"}
    keys |= {"env": {"HF_TOKEN": "${HF_TOKEN}"}, "volumes": ["./weights:/w:ro", "cache:/cache"]}
    wide = {"gpus": 2, "ready": "/health", "container-args": "--cap-add IPC_LOCK -u 0:5 -w /w"}
    narrow = {"gpus": 1, "port": 8100, "restart": "always", "container-args": ["--shm-size=1g"]}
    return workloads_file(tmp_path, **{"7b": keys | wide, "narrow": keys | narrow})


def test_a_dry_run_shows_the_engine_s_own_command_and_no_secret(on, file, tmp_path):
    shown = on("dgx-h100").json("up", file, "--dry-run")["replicas"]
    wide, narrow = (" ".join(one["container_argv"]) for one in shown)
    mounts = f"--volume {tmp_path}/weights:/w:ro --volume cache:/cache"
    assert (
        f"127.0.0.1:8000:8000 {mounts} --cap-add IPC_LOCK -u 0:5 -w /w example.org/server:1" in wide
    )
    assert (
        "--shm-size=16g" in wide and "--env HF_TOKEN " in wide and narrow.count("--shm-size") == 1
    )
    text = on("dgx-h100")("up", file, "--dry-run").stdout
    assert mounts in text and "sesame" not in text + json.dumps(shown)
    assert shown[0]["env"]["FROM_FILE"] == "***"


def test_a_unit_has_the_volumes_and_its_variables_apart(on, file, tmp_path):
    on("dgx-h100")("fit", file, "--emit", "systemd", "-o", tmp_path / "out")
    unit = (tmp_path / "out/gpuyard-narrow-0.service").read_text()
    assert f"--volume {tmp_path}/weights:/w:ro" in unit and "--env FROM_FILE" in unit
    assert "Restart=always" in unit and "sesame" not in unit
    assert 'HF_TOKEN="sesame"' in (tmp_path / "out/gpuyard-narrow-0.env").read_text()


def test_compose_takes_the_volumes_and_flags(on, file, need, tmp_path):
    data = yaml.safe_load(file.read_text())
    data["workloads"][1]["container-args"] += [
        *("--ulimit", "memlock=-1", "--ipc=host", "--entrypoint", "/bin/a b", "--init", "-m", "4g"),
        *("--cpus=1.5", "--add-host", "db:10.0.0.1", "--security-opt", "label=disable"),
        *("--group-add=44", "--device=/dev/fuse", "--tmpfs=/run", "--dns=10.0.0.2", "--pid=host"),
        *("--cap-drop=ALL", "--read-only", "--privileged", "--hostname=h", "--runtime=nvidia"),
        "--network=host",
    ]
    file.write_text(json.dumps(data | {"name": "shop"}))
    on("dgx-h100")("fit", file, "--emit", "compose", "-o", tmp_path / "out")
    argv = [need("docker-compose"), "-f", tmp_path / "out/compose.yaml", "config", "--format=json"]
    read = json.loads(subprocess.check_output(argv))
    wide, narrow = read["services"]["7b-0"], read["services"]["narrow-0"]
    assert [(v["source"], v["target"], v.get("read_only", False)) for v in wide["volumes"]] == [
        (f"{tmp_path}/weights", "/w", True),
        ("cache", "/cache", False),
    ]
    assert (read["name"], read["volumes"]["cache"]["name"]) == ("gpuyard-shop", "cache")
    assert (int(wide["shm_size"]), int(narrow["shm_size"])) == (16 << 30, 1 << 30)
    assert (wide["cap_add"], wide["user"], wide["working_dir"]) == (["IPC_LOCK"], "0:5", "/w")
    assert (narrow["entrypoint"], narrow["ulimits"]["memlock"]["hard"]) == (["/bin/a b"], -1)
    assert {"HF_TOKEN": "sesame", "FROM_FILE": "yes"}.items() <= wide["environment"].items()


def test_kubernetes_takes_the_services_probes_and_volumes(on, file, need, tmp_path):
    need("kube-apiserver")
    on("dgx-h100")("fit", file, "--emit", "kubernetes", "-o", tmp_path / "out")
    cluster = Cluster(tmp_path)
    try:
        cluster.start()
        cluster.kubectl("apply", "--validate=strict", "-f", tmp_path / "out")
        pods = [one["spec"]["template"] for one in cluster.get("deployments")["items"]]
        services = {
            one["metadata"]["name"]: one["spec"] for one in cluster.get("services")["items"]
        }
    finally:
        cluster.stop()
    for pod, service, port in zip(
        pods, (services["w7b"], services["narrow"]), (8000, 8100), strict=True
    ):
        assert service["selector"].items() <= pod["metadata"]["labels"].items()
        assert service["ports"][0]["targetPort"] == port
    wide, narrow = (pod["spec"]["containers"][0] for pod in pods)
    assert wide["readinessProbe"]["httpGet"]["path"] == "/health"
    assert narrow["readinessProbe"]["tcpSocket"] == {"port": 8100}
    assert wide["securityContext"] == {
        "runAsUser": 0,
        "runAsGroup": 5,
        "capabilities": {"add": ["IPC_LOCK"]},
    }
    assert [one["mountPath"] for one in wide["volumeMounts"]] == ["/w", "/cache", "/dev/shm"]
    path, claim, shm = pods[0]["spec"]["volumes"]
    assert path["hostPath"]["path"] == f"{tmp_path}/weights"
    assert (claim["persistentVolumeClaim"]["claimName"], shm["emptyDir"]["medium"]) == (
        "cache",
        "Memory",
    )


@pytest.mark.parametrize("kind", ["compose", "kubernetes"])
def test_a_flag_that_a_format_lacks_is_refused_and_never_dropped(on, tmp_path, kind):
    file = workloads_file(tmp_path, a={"gpus": 1, "image": "a:1", "container-args": "--rare=1"})
    assert (
        "no key for --rare"
        in on("h200")("fit", file, "--emit", kind, "-o", tmp_path / "o", code=2).stderr
    )
    assert not (tmp_path / "o").exists()
