from spack_repo.builtin.build_systems.generic import Package

from spack.package import *


class CutlassHeaders(Package):
    """The templates of CUTLASS and CuTe, without the kernels that `cutlass` compiles."""

    homepage = "https://github.com/NVIDIA/cutlass"
    git = "https://github.com/NVIDIA/cutlass.git"

    license("BSD-3-Clause")

    version("4.4.3", tag="v4.4.3", commit="b18df7d206c53394bcdbd71dca917fed0842e684")

    sanity_check_is_file = ("include/cutlass/cutlass.h",)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        install_tree("include", prefix.include)
