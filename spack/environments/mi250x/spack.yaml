# AMD MI250X: the `portable` backend. Messages between GPUs go through the host.
spack:
  specs:
    - sheaf +rocm amdgpu_target=gfx90a +mpi ~openmp
  repos:
    sheaf: ../../spack_repo/sheaf
  develop:
    sheaf: {spec: sheaf@main, path: ../../..}
  concretizer:
    unify: true
  view: true
