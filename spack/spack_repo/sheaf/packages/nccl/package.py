from spack_repo.builtin.packages.nccl.package import Nccl as BuiltinNccl

from spack.package import *


class Nccl(BuiltinNccl):
    """NCCL, in a later version than Spack's own recipe has. Before 2.32 a graph can hang."""

    version("2.32.3-1", sha256="29ac5f4c8c91c6d062eb5fead866efce46ce4b2ea29930caf70665581b868f9e")

    depends_on("python@3:", type="build", when="@2.32:")  # generates its kernels
