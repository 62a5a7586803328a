"""The serving guide's file, on 80 GB of a GPU: do all four of its workloads do their work?

    python benchmarks/serving_guide.py

Needs PyTorch, `transformers[serving]` and 128 GB on the host. The models have random weights. It
only runs CUDA work and a private MPS daemon: no GPU setting is changed.
"""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.request import Request, urlopen

from jobs import JOBS

from gpuyard.backend import open_node
from gpuyard.model.catalog import MODELS
from gpuyard.model.units import MIB

os.environ |= {"GPUYARD_READ_ONLY": "1", "HF_HUB_OFFLINE": "1"}
PORTS, LAYERS = {"chat": 8001, "code": 8002, "rank": 8003}, {"chat": 8, "code": 6}


def gpuyard(*arguments):
    argv = [sys.executable, "-m", "gpuyard", *arguments]
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout


def holders():
    every = json.loads(gpuyard("queue", "--json"))["holders"]
    return {one["workload"]: one for one in every if one["workload"]}


def ask(name):
    """The time that a request takes, and its answer."""
    message = {"role": "user", "content": "w5 w6 w7"}
    body = {"model": f"models/{name}", "messages": [message], "max_tokens": 4, "temperature": 0}
    url, began = f"http://localhost:{PORTS[name]}/v1/chat/completions", time.perf_counter()
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=120) as response:
        text = json.load(response)["choices"][0]["message"]["content"]
    return time.perf_counter() - began, text


def steps():
    return gpuyard("logs", "workloads.yaml", "train").count("| step ")


def until(is_so, limit_s=90):
    began = time.perf_counter()
    while not is_so():
        if time.perf_counter() > began + limit_s:
            raise TimeoutError(gpuyard("queue"))
        time.sleep(0.25)
    return time.perf_counter() - began


def set_up():
    shutil.copy(JOBS / "guide.yaml", "workloads.yaml")
    shutil.copy(JOBS / "language_server.py", "rank.py")
    shutil.copy(JOBS / "endless_training.py", "train.py")
    make = (sys.executable, JOBS / "random_chat_model.py")
    making = [subprocess.Popen([*make, f"models/{name}", str(n)]) for name, n in LAYERS.items()]
    if any(process.wait() for process in making):
        sys.exit("The models could not be made.")


def leave_80_gb(stack):
    """Of a larger GPU, an idle lease takes the rest."""
    with open_node() as node:
        rest_mib = node.gpu(0).memory_bytes // MIB - MODELS["h100"].memory_mib
    if rest_mib > 1024:
        run = (sys.executable, "-m", "gpuyard", "run", "--soft", "--lend", f"--mem={rest_mib}M")
        stack.enter_context(subprocess.Popen([*run, "cat"], stdin=subprocess.PIPE))
        until(lambda: json.loads(gpuyard("queue", "--json"))["holders"])


def main():
    began = time.perf_counter()
    print(gpuyard("up", "workloads.yaml", "--soft", "--detach"))
    print(f"up took {time.perf_counter() - began:.0f} s")
    first = {name: ask(name)[1] for name in PORTS}
    warm_s = statistics.median(ask("code")[0] for _ in range(5))
    turns = [(name, *ask(name)) for _ in range(10) for name in ("chat", "code")]
    print(
        f"20 requests in turn to chat and code: median {statistics.median(t[1] for t in turns):.2f}"
        f" s, most {max(t[1] for t in turns):.2f} s, against {warm_s:.2f} s awake; "
        f"{sum(text != first[name] for name, _, text in turns)} wrong"
    )
    alone_s = statistics.median(ask("rank")[0] for _ in range(50))
    print(f"training began {until(lambda: steps() > 10):.0f} s later")
    before, began, beside = steps(), time.perf_counter(), []
    for _ in range(50):
        beside.append(ask("rank"))
        time.sleep(0.1)
    print(
        f"beside {(steps() - before) / (time.perf_counter() - began):.1f} steps/s of training, "
        f"rank takes {1000 * statistics.median(took for took, _ in beside):.1f} ms, against "
        f"{1000 * alone_s:.1f} alone; {sum(text != first['rank'] for _, text in beside)} wrong"
    )
    gpuyard("up", "workloads.yaml", "--soft", "--detach")
    print(f"after another up: { {name: one['state'] for name, one in holders().items()} }")
    took_s, text = ask("chat")
    print(f"chat answers through the training in {took_s:.2f} s; right: {text == first['chat']}")
    os.kill(holders()["code"]["pid"], signal.SIGKILL)
    back_s = until(
        lambda: (holders()["code"]["restarts"], holders()["code"]["phase"]) == (1, "ready")
    )
    print(f"code, killed, is ready after {back_s:.0f} s; right: {ask('code')[1] == first['code']}")
    before = steps()
    print(f"training goes on {until(lambda: steps() > before + 5):.0f} s later")
    print(f"restarts: { {name: one['restarts'] for name, one in holders().items()} }")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as to_end:
        os.chdir(folder)
        os.environ["XDG_STATE_HOME"] = str(Path(folder, "state"))
        set_up()
        leave_80_gb(to_end)
        try:
            main()
        finally:
            gpuyard("down", "workloads.yaml")
            said = gpuyard("logs", "workloads.yaml").splitlines()
            print(*(line for line in said if "gpuyard: " in line or "rror" in line), sep="\n")
