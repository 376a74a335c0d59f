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
    # The version that Sheaf is tested with. cuDNN is left at Spack's newest: see docs/gb300.md.
    cuda: {require: "@13.0"}
