from spack_repo.builtin.build_systems.generic import Package

from spack.package import *


class CudnnFrontend(Package):
    """NVIDIA's header-only C++ interface to cuDNN's graphs."""

    homepage = "https://github.com/NVIDIA/cudnn-frontend"
    git = "https://github.com/NVIDIA/cudnn-frontend.git"

    license("MIT")

    version("1.23.0", tag="v1.23.0", commit="fb682ce761a2705e40f9b5d528737a3e0eb33cec")

    depends_on("cudnn@9:")

    sanity_check_is_file = ("include/cudnn_frontend.h",)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        install_tree("include", prefix.include)
