# NVIDIA A100: the `portable` backend.
spack:
  specs:
    - sheaf +cuda cuda_arch=80 +mpi +nccl ~openmp
  repos:
    sheaf: ../../spack_repo/sheaf
  develop:
    sheaf: {spec: sheaf@main, path: ../../..}
  concretizer:
    unify: true
  view: true
  packages:
    # The versions that Sheaf is tested with.
    cuda: {require: "@13.0"}
    cudnn: {require: "@9.19"}
