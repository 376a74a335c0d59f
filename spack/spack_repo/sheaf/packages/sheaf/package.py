from pathlib import Path

from spack_repo.builtin.build_systems.cmake import CMakePackage, generator
from spack_repo.builtin.build_systems.cuda import CudaPackage
from spack_repo.builtin.build_systems.rocm import ROCmPackage

from spack.package import *

CHECKOUT = Path(__file__).resolve().parents[5]
CUDA_ARCHITECTURES = ("80", "90", "100", "103")


class Sheaf(CMakePackage, CudaPackage, ROCmPackage):
    """Trains Mixture-of-Experts language and vision-language models on packed documents."""

    # The source is the repository that holds this recipe, wherever it was cloned from.
    homepage = (CHECKOUT / "README.md").as_uri()
    git = CHECKOUT.as_uri()

    # No branch is named, so the sources are those of the recipe's own commit.
    version("main")

    generator("ninja")

    variant("openmp", default=True, description="Run Kokkos's host kernels on many threads")
    variant("mpi", default=True, description="Run on many ranks")
    variant("nccl", default=True, when="+cuda+mpi", description="Send between GPUs with NCCL")
    variant("nccl", default=True, when="+rocm+mpi", description="Send between GPUs with RCCL")
    variant("onednn", default=True, when="~cuda~rocm", description="Build the fast `cpu` backend")
    variant("arrow", default=True, description="Read Parquet, Arrow and CSV files")

    conflicts("+cuda", when="+rocm", msg="Kokkos takes one kind of GPU")
    conflicts("%gcc@:11", msg="Sheaf needs GCC 12 or later")

    depends_on("cxx", type="build")
    depends_on("cmake@3.25:", type="build")
    depends_on("catch2@3.3:", type="test")

    depends_on("kokkos@5:~cmake_lang")
    depends_on("kokkos-kernels@5:")
    depends_on("cli11@2:")
    depends_on("fmt@9:")
    depends_on("giflib@5.1:")
    depends_on("jpeg")
    depends_on("libpng@1.6.31:")
    depends_on("libwebp+libwebpdemux")
    depends_on("nlohmann-json@3.11:")
    depends_on("pcre2+jit")
    depends_on("simdjson@3:")
    depends_on("utf8proc")
    depends_on("xxhash")
    depends_on("yaml-cpp@0.7:")
    depends_on("zlib-api")
    depends_on("zstd")
    depends_on("arrow@21:+csv+ipc+parquet+brotli+lz4+snappy+zlib+zstd", when="+arrow")
    depends_on("mpi@3:", when="+mpi")

    for device in ("cuda", "rocm", "openmp"):
        depends_on(f"kokkos+{device}", when=f"+{device}")
        depends_on(f"kokkos~{device}", when=f"~{device}")

    # oneDNN and Kokkos must share one pool of threads.
    depends_on("onednn@3.4: cpu_runtime=omp", when="+onednn+openmp")
    depends_on("onednn@3.4: cpu_runtime=seq", when="+onednn~openmp")

    with when("+cuda"):
        requires(
            *(f"cuda_arch={arch}" for arch in CUDA_ARCHITECTURES),
            msg="Set cuda_arch to one of 80 (A100), 90 (H100), 100 (B200) and 103 (GB300)",
        )
        depends_on("cuda@13:")
        depends_on("cudnn@9.19:")
        depends_on("cudnn-frontend@1.26:")
        # 4.3.4 mends Blackwell's tensor maps, but until 4.4 that needs a link to the driver.
        depends_on("cutlass-headers@4.4:")
        depends_on("kokkos+wrapper+cuda_constexpr~cuda_relocatable_device_code")
        depends_on("kokkos@5.1:", when="cuda_arch=103")
        for arch in CUDA_ARCHITECTURES:
            depends_on(f"kokkos cuda_arch={arch}", when=f"cuda_arch={arch}")
            depends_on(f"nccl cuda_arch={arch}", when=f"+nccl cuda_arch={arch}")

    with when("+rocm"):
        depends_on("hip@7:")
        depends_on("hipblaslt")
        depends_on("rccl", when="+nccl")
        depends_on("fmt@11.1:")  # ROCm 7's compiler refuses earlier ones
        for target in ROCmPackage.amdgpu_targets:
            for package in ("kokkos", "hipblaslt"):
                depends_on(f"{package} amdgpu_target={target}", when=f"amdgpu_target={target}")
            depends_on(f"rccl amdgpu_target={target}", when=f"+nccl amdgpu_target={target}")

    sanity_check_is_file = ("bin/sheaf", "include/sheaf/error.hpp")

    def cmake_args(self) -> list:
        spec = self.spec
        devices = {"+cuda": "CUDA", "+rocm": "HIP", "+openmp": "OPENMP"}
        args = [
            self.define("SHEAF_BUILD_TESTS", self.run_tests),
            self.define("SHEAF_KOKKOS_DEVICES", [d for v, d in devices.items() if v in spec]),
            # ccache cannot see the flags that Spack's compiler wrapper adds.
            self.define("SHEAF_CCACHE", False),
        ]
        # A variant that does not apply is absent, and its option must be off too.
        for name in ("arrow", "cuda", "mpi", "nccl", "onednn"):
            args.append(self.define(f"SHEAF_ENABLE_{name.upper()}", spec.satisfies(f"+{name}")))

        if spec.satisfies("+cuda"):
            # The C++ compiler stays: CMake sends only the files that include Kokkos through nvcc.
            (arch,) = spec.variants["cuda_arch"].value
            suffix = "" if arch == "80" else "a"
            args.append(self.define("SHEAF_CUDA_ARCHITECTURES", arch + suffix))
            args.append(self.define("CMAKE_CUDA_COMPILER", spec["cuda"].prefix.bin.nvcc))
        if spec.satisfies("+rocm"):
            args.append(self.define("CMAKE_CXX_COMPILER", spec["hip"].hipcc))
        return args

    def test_train(self) -> None:
        """Train the quickstart deck for two steps."""
        deck = self.prefix.share.sheaf.inputs.join("quickstart.yaml")
        sheaf = Executable(self.prefix.bin.sheaf)
        sheaf("train", deck, "train.steps=2", "optimizer.warmup_steps=1")
