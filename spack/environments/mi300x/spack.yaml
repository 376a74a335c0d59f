# AMD MI300X: the `portable` backend.
spack:
  specs:
    - sheaf +rocm amdgpu_target=gfx942 +mpi +nccl ~openmp
  repos:
    sheaf: ../../spack_repo/sheaf
  develop:
    sheaf: {spec: sheaf@main, path: ../../..}
  concretizer:
    unify: true
  view: true
