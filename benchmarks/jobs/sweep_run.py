"""One run of a sweep: sweep_run.py KIND STEPS.

With no STEPS it works for each time that it reads, in seconds, and prints its steps a second.
"""

import sys
import time


def openmm():
    """23,000 atoms of water, with PME. A step here is 50 of the integrator's."""
    import openmm as mm
    from openmm import app, unit

    field = app.ForceField("amber14/tip3pfb.xml")
    water = app.Modeller(app.Topology(), [])
    water.addSolvent(field, boxSize=mm.Vec3(6.2, 6.2, 6.2) * unit.nanometers)
    system = field.createSystem(
        water.topology, app.PME, 0.9 * unit.nanometers, constraints=app.HBonds
    )
    integrator = mm.LangevinMiddleIntegrator(300, 1, 0.002)
    context = mm.Context(system, integrator, mm.Platform.getPlatformByName("CUDA"))
    context.setPositions(water.positions)

    def step():
        integrator.step(50)
        context.getState(getEnergy=True)

    return step


def training():
    """ResNet-50 in bf16, on batches of 32 images of 128 by 128."""
    import torch_models

    return torch_models.training(torch_models.resnet50(), 32, 3, 128, 128)


def matmul():
    import torch

    a, b = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)

    def step():
        for _ in range(10):
            a @ b
        torch.cuda.synchronize()

    return step


if __name__ == "__main__":
    step = {"openmm": openmm, "training": training, "matmul": matmul}[sys.argv[1]]()
    for _ in range(int(sys.argv[2]) if sys.argv[2:] else 3):
        step()
    for line in () if sys.argv[2:] else sys.stdin:
        steps, began = 0, time.monotonic()
        while not steps or time.monotonic() - began < float(line):
            step()
            steps += 1
        print(steps / (time.monotonic() - began), flush=True)
