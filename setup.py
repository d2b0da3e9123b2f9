"""Builds the extension with CMake, if it can. The package's metadata is in pyproject.toml."""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


def dlpack_folders() -> list[str]:
    """DLPack has no package of its own. Its makers ship its header in tvm_ffi, as does torch."""
    folders = []
    for package, inside in {"tvm_ffi": "include/dlpack", "torch": "include/ATen"}.items():
        if (found := importlib.util.find_spec(package)) and found.origin:
            folders.append(str(Path(found.origin).parent / inside))
    return folders


class BuildWithCMake(build_ext):
    def run(self) -> None:
        # Or an earlier build's module would be installed, or stay in place, if this one fails.
        Path(self.get_ext_fullpath(native.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        configure = [
            "cmake",
            "--fresh",  # an earlier build's cache names tools that pip has since deleted
            f"-S{Path(__file__).resolve().parent}",
            f"-B{self.build_temp}",
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DDLPACK_FOLDERS={';'.join(dlpack_folders())}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        for command in (configure, ["cmake", "--build", self.build_temp]):
            if subprocess.run(command).returncode:
                raise CompileError(f"{shlex.join(command)} failed.")


# setuptools goes on without an optional extension that does not compile.
required = os.environ.get("ULENS_FAST_REQUIRE_EXTENSION") == "1"
native = Extension("ulens_fast._native", sources=[], optional=not required)
setup(
    ext_modules=[] if sys.platform == "win32" else [native],
    cmdclass={"build_ext": BuildWithCMake},
)
