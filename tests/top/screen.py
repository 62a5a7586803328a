"""`top` on a screen that tests can read."""

from contextlib import asynccontextmanager

from gpuyard.backend import open_node
from gpuyard.host.occupants import Occupancy
from gpuyard.metrics.health import FOR_HEALTH
from gpuyard.metrics.monitor import Monitor
from gpuyard.metrics.sampler import FOR_VERDICT
from gpuyard.top.app import Top


@asynccontextmanager
async def top(sim):
    """The pilot, and a function that waits for text on the 80 × 24 screen and gives it all."""
    with open_node(sim) as node, Monitor(node, 0.3, FOR_VERDICT | FOR_HEALTH) as monitor:
        app = Top("lab (simulated)", monitor.state, Occupancy(node.host), 0.3)
        async with app.run_test(size=(80, 24)) as pilot:

            async def shows(text):
                for _ in range(300):
                    await pilot.pause(0.1)
                    screen = "\n".join(s.text for s in app.screen._compositor.render_strips())
                    if text in screen:
                        return screen
                raise AssertionError(f"no {text!r} in\n{screen}")

            yield pilot, shows
