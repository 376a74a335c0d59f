# NVIDIA GB300, with its Grace host: the `cuda` and `portable` backends.
spack:
  specs:
    - "sheaf +cuda cuda_arch=103 +mpi +nccl ~openmp target=neoverse_v2 ^kokkos@5.1:"
  repos:
    sheaf: ../../spack_repo/sheaf
  develop:
    sheaf: {spec: sheaf@main, path: ../../..}
  concretizer:
    unify: true
  view: true
  packages:
    # docs/gb300.md has the reasons.
    cuda: {require: "@13.0"}
    cudnn: {require: "@9.25:"}
    nccl: {require: "@2.32:"}
