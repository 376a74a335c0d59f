# AMD MI250X: the `portable` backend.
spack:
  specs:
    - sheaf +rocm amdgpu_target=gfx90a +mpi +nccl ~openmp
  repos:
    sheaf: ../../spack_repo/sheaf
  develop:
    sheaf: {spec: sheaf@main, path: ../../..}
  concretizer:
    unify: true
  view: true
