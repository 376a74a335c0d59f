from spack_repo.builtin.packages.onednn.package import Onednn as BuiltinOnednn

from spack.package import *


class Onednn(BuiltinOnednn):
    """oneDNN, in a later version than Spack's own recipe has. Products that repeat need 3.4."""

    git = "https://github.com/uxlfoundation/oneDNN.git"

    version("3.12.1", tag="v3.12.1", commit="c8c37fdbecb5aa4dcf5ea7e77fba0fd1a98bd16f")

    depends_on("cmake@3.13:", type="build", when="@3.12:")

    def cmake_args(self) -> list:
        return [*super().cmake_args(), self.define("DNNL_BUILD_EXAMPLES", False)]
