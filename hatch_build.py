"""Adds the kernel, which is the loops that run for each record, to a wheel if Cython and a C compiler manage it.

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

_SETUP = """
import os

from Cython.Build import cythonize
from setuptools import setup

modules = cythonize("skidway/**/*.pyx", compiler_directives={"language_level": 3, "cdivision": True})
for module in modules:
    module.extra_compile_args = [] if os.name == "nt" or "CFLAGS" in os.environ else ["-O2", "-g0"]
setup(packages=[], ext_modules=modules, options={"build_ext": {"parallel": 3}})
"""


def _wanted():
    choice = os.environ.get("SKIDWAY_COMPILE", "")
    if choice not in ("", "0", "1"):
        raise ValueError(f"SKIDWAY_COMPILE is {choice!r}: use 1 to insist on compiling, 0 to skip it, or unset it")
    if choice:
        return choice == "1"
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    return sys.implementation.name == "cpython" and shutil.which(compiler) is not None


class CompileKernel(BuildHookInterface):
    _work = None

    def initialize(self, version, build_data):
        if version == "editable" or not _wanted():
            return
        self._work = tempfile.TemporaryDirectory()
        work = Path(self._work.name)
        for file in self.build_config.builder.recurse_included_files():
            if file.path.endswith((".pyx", ".pxd", "__init__.py")):
                (work / file.distribution_path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file.path, work / file.distribution_path)
        (work / "setup.py").write_text(_SETUP)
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
