repo_index:
  paths:
    - spack/spack_repo/sheaf
