"""Adds the per-record loops to a wheel compiled, from the same source, if mypyc and a C compiler manage it.

SKIDWAY_COMPILE=0 skips that, and SKIDWAY_COMPILE=1 makes a failure an error. An editable install is never compiled, and
nothing is written into the source tree, so no stale module can hide an edit.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMPILED = {
    "skidway/client/_producer/accumulator.py": "client/_producer/accumulator.py",
    "skidway/client/_producer/batch.py": "client/_producer/batch.py",
    "skidway/client/_producer/columns.py": "client/_producer/columns.py",
    "skidway/wire/partitioner.py": "protos/skidway/wire/partitioner.py",
    "skidway/wire/records.py": "protos/skidway/wire/records.py",
    "skidway/wire/validation.py": "protos/skidway/wire/validation.py",
    "skidway/wire/varint.py": "protos/skidway/wire/varint.py",
}
# mypyc sees these files alone, so the build needs none of the package's dependencies.
_SETUP = """
from mypyc.build import mypycify
from setuptools import setup

options = ["--follow-imports=skip", "--ignore-missing-imports", "--no-site-packages"]
modules = mypycify(options + {files!r}, opt_level="2", debug_level="0", group_name="skidway.loops")
setup(packages=[], ext_modules=modules)
"""


def _wanted():
    choice = os.environ.get("SKIDWAY_COMPILE", "")
    if choice not in ("", "0", "1"):
        raise ValueError(f"SKIDWAY_COMPILE is {choice!r}: use 1 to insist on compiling, 0 to skip it, or unset it")
    if choice:
        return choice == "1"
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    return sys.implementation.name == "cpython" and shutil.which(compiler) is not None


class CompileLoops(BuildHookInterface):
    _work = None

    def initialize(self, version, build_data):
        if version == "editable" or not _wanted():
            return
        self._work = tempfile.TemporaryDirectory()
        work = Path(self._work.name)
        for target, source in COMPILED.items():
            (work / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(self.root, source), work / target)
            for package in Path(target).parents[:-1]:
                (work / package / "__init__.py").touch()
        (work / "setup.py").write_text(_SETUP.format(files=list(COMPILED)))
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--build-lib", "out"]
        done = subprocess.run(command, cwd=work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            if os.environ.get("SKIDWAY_COMPILE") == "1":
                raise RuntimeError(f"SKIDWAY_COMPILE is 1, and compiling failed:\n{done.stdout}")
            self.app.display_warning(f"Compiling failed, so this wheel is pure Python and slower:\n{done.stdout}")
            return
        built = (path for path in (work / "out").rglob("*") if path.is_file())
        build_data["force_include"] |= {str(path): path.relative_to(work / "out").as_posix() for path in built}
        build_data |= {"pure_python": False, "infer_tag": True}

    def finalize(self, version, build_data, artifact_path):
        if self._work is not None:
            self._work.cleanup()
