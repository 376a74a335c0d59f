# A machine without GPUs: the `cpu` and `portable` backends.
spack:
  specs:
    - sheaf +openmp +mpi +onednn
  repos:
    sheaf: ../../spack_repo/sheaf
  develop:
    sheaf: {spec: sheaf@main, path: ../../..}
  concretizer:
    unify: true
  view: true
