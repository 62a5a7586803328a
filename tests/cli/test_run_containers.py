"""`run` in containers: real Podman and Apptainer, and the command that Docker is given."""

import csv
import json
import os
import re
import shutil
import subprocess

import pytest

from gpuyard.backend import open_node
from gpuyard.model.device_name import find_device
from gpuyard.run.containers.oci import cdi_name
from gpuyard.run.preload import built_library
from tests.nodes import node_file, sliced, workloads_file
from tests.run.stand_in import HERE, build_driver
from tests.sandbox import AS_NOBODY, sandbox
from tests.servers import until

PODMAN_SETTINGS = '[engine]\nruntime="runc"\ncgroup_manager="cgroupfs"\nevents_logger="none"\n'
PODMAN_ENV = {
    **dict.fromkeys(("HOME", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME", "GPUYARD_STATE_DIR"), "/run/u"),
    "CONTAINERS_CONF": "/run/u/containers.conf",
    "STORAGE_DRIVER": "vfs",
}


@pytest.fixture
def box(need, tmp_path):
    """Namespaces whose own /run is the one place that a second user can reach."""
    need("ip")
    with sandbox(tmp_path) as made:
        root = tmp_path / "image"
        for folder in ("bin", "etc", "tmp", "proc", "sys", "dev", "root", "var/tmp"):
            (root / folder).mkdir(parents=True)
        shutil.copy(need("busybox"), root / "bin")
        for name in ("sh", "env", "sleep"):
            (root / "bin" / name).symlink_to("busybox")
        add_parked_job(need("cc"), root)
        (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (root / "etc/group").write_text("root:x:0:\n")
        yield made


def add_parked_job(cc, root):
    """`/bin/job` counts on the stand-in driver, rests until it is parked, and counts on."""
    build_driver(cc, root / "bin")
    job = (HERE / "resting_job.c", root / "bin/libcuda.so.1", "-Wl,-rpath,/bin")
    subprocess.run([cc, *job, "-o", root / "bin/job"], check=True)
    libc = subprocess.check_output(["ldd", "/bin/sh", built_library()], text=True)
    for path in set(re.findall(r"(?m)(/\S+) \(0x", libc)):
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])


def old_driver(folder):
    return node_file(folder, sliced("a100-40gb", "3g@0", "2g@4"), driver="555.42.06", cuda=12050)


def slices(yard):
    return {one["profile"]: one for one in yard.json("mig", "list")["gpus"][0]["instances"]}


def test_podman_is_given_the_leased_slice_and_checks_its_cuda(on, box, need, tmp_path):
    need("podman")
    found = slices(on(old_driver(tmp_path)))
    devices = [
        {"name": one["uuid"], "containerEdits": {"env": [f"INJECTED={profile}"]}}
        for profile, one in found.items()
    ]
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    (tmp_path / "cdi.json").write_text(json.dumps(spec))
    (tmp_path / "containers.conf").write_text(PODMAN_SETTINGS)
    script = "mkdir /run/cdi /run/u; cp cdi.json /run/cdi; cp node.yaml containers.conf /run/u"
    box.run("sh", "-c", f"{script}; tar -C image -cf /run/u/image.tar .; chown nobody /run/u")
    env = dict(PODMAN_ENV)

    def user(*argv, code=0):
        return box.run(*AS_NOBODY, *argv, env=env, cwd="/run/u", code=code)

    def run(image, *argv, flags=(), inside="--network=none", code=0):
        flags = ("--mem", "15G", *flags, "--podman", image, f"--container-args={inside}")
        return user(*on("node.yaml").argv("run", *flags, *argv), code=code)

    user("podman", "import", "image.tar", "localhost/plain")
    user("podman", "import", "--change", "ENV CUDA_VERSION=13.0.1", "image.tar", "localhost/new")
    script = 'echo $INJECTED $CUDA_VISIBLE_DEVICES "$0"; exit 9'
    done = run("localhost/plain", "/bin/sh", "-c", script, "a  $b", code=9)
    assert done.stdout == f"3g.20gb {found['3g.20gb']['uuid']} a  $b\n"
    assert "upgrade the driver to 580" in run("localhost/new", "/bin/env", code=1).stderr
    assert "INJECTED" in run("localhost/new", "/bin/env", flags=["--force"]).stdout

    reaches = "test -e $CUDA_MPS_PIPE_DIRECTORY/control -a -e $LD_PRELOAD"
    run("localhost/plain", "/bin/sh", "-c", reaches, flags=["--soft"])

    for flags in (["--park-after", "0.5s"], ["--park-after", "0.5s", "--soft"]):
        done = run("localhost/plain", "/bin/job", flags=flags)
        assert done.stdout == "2\n" and "is parked" in done.stderr

    variables = {"TOKEN": "open\nsesame", "HOME": "/elsewhere"}
    start = {"image": "localhost/plain", "command": ["/bin/env"], "env": variables}
    file = workloads_file(tmp_path, a={"profile": "3g", **start})
    user("mkdir", "bin")
    user("cp", file, ".")
    user("ln", "-s", *map(need, ("podman", "conmon", "runc")), "bin")
    only_podman = ("env", "PATH=/run/u/bin")
    replica = ("run", "--workload", f"{file.name}:a", "--container-args=--network=none")
    printed = user(*only_podman, *on("/run/u/node.yaml").argv(*replica)).stdout
    assert all(f"{name}={value}\n" in printed for name, value in variables.items())

    (tmp_path / "policy").write_text("version: v1\ngrace: 0.5s")
    env["GPUYARD_POLICY"] = str(tmp_path / "policy")

    def on_file(command, *flags):
        return user(*only_podman, *on("/run/u/node.yaml").argv(command, file.name, *flags)).stdout

    def replica_is(**fields):
        holder = json.loads(user(*on("/run/u/node.yaml").argv("queue", "--json")).stdout)[
            "holders"
        ][0]
        return holder if fields.items() <= holder.items() else None

    serve = {"command": ["/bin/busybox", "httpd", "-f", "-p", "{port}", "-h", "/www"], "port": 8000}
    serve |= {"volumes": ["./www:/www:ro"], "container-args": "--network=host", "ready": "/weights"}
    workloads_file(tmp_path, a={"profile": "3g", "image": "localhost/plain", **serve})
    user("sh", "-c", f"cp {file} .; mkdir www; echo 1 > www/weights")
    user("ln", "-s", need("sh"), "bin")
    on_file("up", "--detach")
    user(
        "kill", "-9", replica_is(phase="ready")["pid"]
    )  # Podman's client, which leaves its container
    until(lambda: replica_is(phase="ready", restarts=1))
    assert len(user("podman", "ps", "--all", "--quiet").stdout.split()) == 1
    user("podman", "import", "--change", "ENV NEW=1", "image.tar", "localhost/plain")
    assert "for a change of image: a/0" in on_file("up", "--detach")
    on_file("down")
    assert user("podman", "ps", "--all", "--quiet").stdout == ""

    run("localhost/plain", "/bin/sleep", "600", flags=["--soft", "--time", "4s"], code=124)
    assert user("podman", "ps", "--all", "--quiet").stdout == ""
    pid = run("localhost/plain", "/bin/sleep", "600", flags=["--detach"]).stdout.strip()
    until(lambda: user("podman", "ps", "--quiet").stdout)
    user(*on("node.yaml").argv("queue", "cancel", pid))
    assert user("podman", "ps", "--all", "--quiet").stdout == ""

    run("localhost/plain", "/bin/sleep", "600", inside="--network=none --detach --name left")
    assert "leased to nobody" in run("localhost/plain", "/bin/env", code=1).stderr
    user("podman", "kill", "left")
    assert "INJECTED" in run("localhost/plain", "/bin/env", flags=["--wait"]).stdout


def test_docker_s_soft_slice_has_a_name_a_home_and_the_cache_that_was_meant_for_root(
    on, box, need, tmp_path
):
    """Podman runs Docker's command. Like Docker, it then adds no account of its own."""
    need("podman"), need("newuidmap")
    (tmp_path / "containers.conf").write_text(PODMAN_SETTINGS)
    (tmp_path / "ids").write_text("nobody:200000:65536\n")
    box.run("sh", "-ec", "mount --bind ids /etc/subuid; mount --bind ids /etc/subgid")
    like_docker = "run --userns=keep-id --passwd=false"
    shim = f'#!/bin/sh\n[ $1 = run ] && shift && set -- {like_docker} "$@"\nexec podman "$@"\n'
    (tmp_path / "docker").write_text(shim)
    script = "chmod 1777 image/tmp; chmod +x docker; ln -s sh image/bin/cat; mkdir -p /run/u/hf"
    script += "; cp docker containers.conf /run/u; tar -C image -cf /run/u/image.tar ."
    box.run("sh", "-c", f"{script}; echo 1 > /run/u/hf/model; chown nobody /run/u")
    as_user = {"env": PODMAN_ENV | {"PATH": f"/run/u:{os.environ['PATH']}"}, "cwd": "/run/u"}
    box.run(*AS_NOBODY, "podman", "import", "image.tar", "localhost/plain", **as_user)
    flags = ("--soft", "--mem", "8G", "--docker", "localhost/plain")
    flags += ("--container-args=--network=none -v /run/u/hf:/root/.cache/huggingface",)
    job = "busybox id -un; busybox id -u root; cd; busybox mkdir a .cache/b; cat .cache/hug*/*"
    argv = on("h200").argv("run", *flags, "/bin/sh", "-ec", job)
    assert box.run(*AS_NOBODY, *argv, **as_user).stdout == "nobody\n0\n1\n"


def test_apptainer_sees_its_slice_through_cleanenv_and_old_cuda_warns(on, box, need, tmp_path):
    need("apptainer")
    yard = on(old_driver(tmp_path))
    box.run("apptainer", "build", "--sandbox", "built", "image")
    exported = 'export CUDA_VERSION="${CUDA_VERSION:-"10.1.243"}"\n'
    script = tmp_path / "built/.singularity.d/env/10-docker2singularity.sh"
    script.write_text(exported)
    flags = ("--profile", "2g", "--sing-img", "built", "--container-args=--cleanenv")
    done = box.run(*yard.argv("run", *flags, "/bin/env"))
    assert f"CUDA_VISIBLE_DEVICES={slices(yard)['2g.10gb']['uuid']}" in done.stdout.split()
    assert "CUDA 10.1 has no native code for the NVIDIA A100" in done.stderr
    reaches = "test -e $CUDA_MPS_PIPE_DIRECTORY/control -a -e $LD_PRELOAD"
    soft = ("--soft", "--mem", "2G", "--sing-img", "built", "--container-args=--containall")
    box.run(*yard.argv("run", *soft, "/bin/sh", "-c", reaches))
    assert box.run(*yard.argv("run", *soft, "--park-after", "0.5s", "/bin/job")).stdout == "2\n"
    box.run(*yard.argv("run", *soft, "--time", "2s", "/bin/sleep", "600"), code=124)

    script.write_text(exported.replace("10.1.243", "13.0.1"))
    whole = on(node_file(tmp_path, "a30", driver="535.183.01", cuda=12020))
    job = ("run", "--runner-bin", need("mpirun.mpich"), "--num-procs", 2, "--sing-img", "built")
    assert "--force starts it" in box.run(*whole.argv(*job, "/bin/env"), code=1).stderr
    box.run(*whole.argv(*job, "--force", "/bin/env"))


@pytest.fixture
def plan(on, tmp_path, monkeypatch):
    """A dry run where no engine can be reached: one that knows no image stands in."""
    for engine in ("docker", "podman"):
        (tmp_path / engine).symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda node, *flags: json.loads(on(node)("run", "--dry-run", "--json", *flags).stdout)


def test_docker_s_device_list_is_one_csv_field(on, plan, tmp_path):
    node = old_driver(tmp_path)
    argv = plan(node, "--device", "0:0,0:1", "--docker", "image", "serve", "a b")["argv"]
    (field,) = next(csv.reader([argv[argv.index("--gpus") + 1]]))
    uuids = field.removeprefix("device=").split(",")
    assert set(uuids) == {one["uuid"] for one in slices(on(node)).values()}
    assert argv[-3:] == ["image", "serve", "a b"]


@pytest.mark.parametrize(
    ("keys", "address"),
    [({}, "127.0.0.1"), ({"listen": "0.0.0.0"}, "0.0.0.0"), ({"listen": "::1"}, "[::1]")],
)
def test_a_workload_s_port_is_on_loopback_and_its_variables_are_in_no_argument(
    plan, tmp_path, keys, address
):
    start = {"image": "image", "port": 8000, "env": {"TOKEN": "sesame", "DOCKER_HOST": "inside"}}
    file = workloads_file(tmp_path, a={"gpus": 1, **start, **keys})
    planned = plan("h200", "--workload", f"{file}:a")
    assert planned["argv"][planned["argv"].index("--publish") + 1] == f"{address}:8000:8000"
    assert not any("sesame" in word for word in planned["argv"])
    assert ("TOKEN" in planned["argv"], planned["env"]) == (True, {"TOKEN": "sesame"})


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"image": "image", "port": 80, "listen": "0.0.0.0:80"}, "an IP address with no port"),
        ({"command": ["true"], "port": 80, "listen": "127.0.0.1"}, "put that in its command"),
    ],
)
def test_a_listen_that_would_not_hold_is_refused(on, tmp_path, keys, error):
    file = workloads_file(tmp_path, a={"gpus": 1, **keys})
    assert error in on("h200")("fit", file, code=2).stderr


@pytest.mark.usefixtures("plan")
def test_container_needs_no_standard_input(on):
    done = on("a30").spawn("run", "--dry-run", "--podman", "image", preexec_fn=lambda: os.close(0))
    assert "podman run" in done.stdout


def test_dry_run_shows_the_renumbering_inside_a_container(plan):
    planned = plan("dgx-1", "--device", "6,2", "--docker", "image")
    assert [(one["device"], one["visible_as"]) for one in planned["devices"]] == [
        ("6", "1"),
        ("2", "0"),
    ]
    assert "CUDA_VISIBLE_DEVICES=1,0" in planned["argv"]


def test_old_form_of_a_slice_s_uuid_is_taken_and_index_only_cdi_specs_are_served(tmp_path):
    with open_node(old_driver(tmp_path)) as node:
        (gpu,) = node.gpus()
    device = find_device(f"MIG-{gpu.uuid}/{gpu.instances[0].gi}/0", [gpu])
    assert cdi_name(device, f"nvidia.com/gpu {device.uuid}") == device.uuid
    assert cdi_name(device, "nvidia.com/gpu 0:0 0:1") == device.label
