"""Jobs that run the real preloaded library against a driver that moves real bytes."""

import ast
import select
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
NOTEBOOK = (sys.executable, str(HERE / "notebook.py"))


def build_driver(cc, folder):
    flags = ("-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic,-soname,libcuda.so.1")
    subprocess.run([cc, HERE / "driver.c", "-o", folder / "libcuda.so.1", *flags], check=True)


class Notebook:
    """`notebook("step()")` runs a cell, and gives its value."""

    def __init__(self, process):
        self.process = process

    def __call__(self, cell):
        self.begin(cell)
        return self.result()

    def begin(self, cell):
        self.process.stdin.write(f"{cell}\n")
        self.process.stdin.flush()

    def has_result(self, within_s):
        return bool(select.select([self.process.stdout], [], [], within_s)[0])

    def result(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return ast.literal_eval(line)

    def await_line(self, words):
        """The next line on its stderr that has these."""
        line = next((line for line in self.process.stderr if words in line), None)
        assert line, f"it never said {words!r}"
        return line

    def end(self):
        """Its exit code, and the rest of its stderr."""
        _, said = self.process.communicate(timeout=60)
        return self.process.returncode, said
