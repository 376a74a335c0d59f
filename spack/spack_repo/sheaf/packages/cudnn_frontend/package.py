from spack_repo.builtin.build_systems.generic import Package

from spack.package import *


class CudnnFrontend(Package):
    """NVIDIA's header-only C++ interface to cuDNN's graphs."""

    homepage = "https://github.com/NVIDIA/cudnn-frontend"
    url = "https://github.com/NVIDIA/cudnn-frontend/archive/refs/tags/v1.26.0.zip"

    license("MIT")

    version("1.26.0", sha256="abe33b7c1892655377cc1e82ada80504e76e81f868f55b95ed2efd35c2df587c")

    depends_on("cudnn@9:")

    sanity_check_is_file = ("include/cudnn_frontend.h",)

    def install(self, spec: Spec, prefix: Prefix) -> None:
        install_tree("include", prefix.include)
