"""`profile --lines`: the lines of Python at which the GPU waits, and the kernels that it runs."""
