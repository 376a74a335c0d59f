from spack_repo.builtin.build_systems.generic import Package

from spack.package import *


class CutlassHeaders(Package):
    """The templates of CUTLASS and CuTe, without the kernels that `cutlass` compiles."""

    homepage = "https://github.com/NVIDIA/cutlass"
    git = "https://github.com/NVIDIA/cutlass.git"

    license("BSD-3-Clause")

    version("4.2.0", tag="v4.2.0", commit="59b61c606fe7aa4d33e60d3e6352cbfde98361c3")

    sanity_check_is_file = ("include/cutlass/cutlass.h",)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        install_tree("include", prefix.include)
