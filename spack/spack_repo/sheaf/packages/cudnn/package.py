import platform

from spack_repo.builtin.packages.cudnn.package import Cudnn as BuiltinCudnn

from spack.package import *

# From NVIDIA's manifest, redistrib_9.28.1.json.
CHECKSUMS = {
    "Linux-x86_64": "324d85cd0f3415c28cf5b193584ea5a2903feb92ac77fb8995017fd3ecbb4283",
    "Linux-aarch64": "f7fba7acb2c12e05ca926cf68999e723e1070ffb6785f30ac455c8ef8ec134b8",
}
CHECKSUM = CHECKSUMS.get(f"{platform.system()}-{platform.machine()}")


class Cudnn(BuiltinCudnn):
    """cuDNN, in a later version than Spack's own recipe has. Blackwell wants 9.25."""

    if CHECKSUM:
        version("9.28.1.4-13", sha256=CHECKSUM)
        depends_on("cuda@13", when="@9.28.1.4-13")
