import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.model.cuda import InstalledDriver, mismatches
from gpuyard.model.gpu import Gpu

A100 = Gpu(index=0, name="A100", capability=(8, 0))
V100 = Gpu(index=0, name="V100", capability=(7, 0))
R535 = InstalledDriver(version="535.183.01", cuda=(12, 2), brand="nvidia")
R580 = InstalledDriver(version="580.65.06", cuda=(13, 0), brand="tesla")
ALLOWS = "cuda>=13.0 brand=tesla,driver>=535,driver<536 brand=nvidia,driver>=535,driver<536"


@pytest.mark.parametrize(
    ("cuda", "requires", "driver", "gpu", "refuses", "reason"),
    [
        ("10.1.243", None, R535, A100, False, "no native code for the A100"),
        ("13.0.1", None, R535, A100, True, "driver 535.183.01 runs CUDA up to 12.2"),
        (None, "cuda>=13.0", R535, A100, True, "the image has CUDA 13.0"),
        ("13.0.1", ALLOWS, R535, A100, False, "the image allows this driver"),
        ("13.0.1", ALLOWS.replace("nvidia", "titan"), R535, A100, True, "up to 12.2"),
        ("13.0.1", ALLOWS.replace("53", "57"), R535, A100, True, "up to 12.2"),
        ("12.6.3", None, R535, A100, False, "most programs run"),
        ("13.0.1", None, R580, V100, False, "no longer supports"),
    ],
)
def test_mismatch_is_named(cuda, requires, driver, gpu, refuses, reason):
    env = {"CUDA_VERSION": cuda or "", "NVIDIA_REQUIRE_CUDA": requires or ""}
    (found,) = mismatches(env, driver, [gpu, gpu])
    assert found.refuses == refuses
    assert reason in found.problem


@pytest.mark.parametrize("env", [{}, {"CUDA_VERSION": "11.8.0"}, {"CUDA_VERSION": "latest"}])
def test_image_that_fits_or_declares_nothing_runs(env):
    assert mismatches(env, R535, [A100]) == ()


@given(st.text("cudarive<>=!,. 0123", max_size=30))
def test_no_requirement_hides_a_driver_that_is_too_old(requirement):
    env = {"CUDA_VERSION": "13.0", "NVIDIA_REQUIRE_CUDA": requirement}
    assert len(mismatches(env, R535, [A100])) == 1
