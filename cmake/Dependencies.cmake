# Finds every dependency, and names all the missing ones at once.

# sheaf_require(NAME SPACK_NAME [find_package's arguments...])
macro(sheaf_require name spack_name)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    list(APPEND sheaf_missing ${name})
    list(APPEND sheaf_missing_in_spack ${spack_name})
  endif()
endmacro()

find_package(Threads REQUIRED)
# `separable_compilation` leaves it to us which files go through the GPU compiler.
sheaf_require(Kokkos kokkos@5: 5 COMPONENTS separable_compilation)
if(Kokkos_FOUND)
  sheaf_require(KokkosKernels kokkos-kernels@5:)
else()
  list(APPEND sheaf_missing_in_spack kokkos-kernels@5:)
endif()
sheaf_require(fmt fmt@9: 9)
sheaf_require(yaml-cpp yaml-cpp)
sheaf_require(nlohmann_json nlohmann-json 3.11)
sheaf_require(simdjson simdjson@3:)
sheaf_require(CLI11 cli11 2)
sheaf_require(JPEG libjpeg-turbo)
sheaf_require(PNG libpng 1.6.31)
sheaf_require(PCRE2 pcre2)
sheaf_require(utf8proc utf8proc)
sheaf_require(xxHash xxhash)
sheaf_require(ZLIB zlib)
sheaf_require(zstd zstd)
sheaf_require(minja "") # two headers, from github.com/google/minja
if(SHEAF_BUILD_TESTS)
  sheaf_require(Catch2 catch2@3.3: 3.3)
endif()
if(SHEAF_ENABLE_CUDA)
  enable_language(CUDA)
  sheaf_require(CUDAToolkit cuda@13: 13)
  list(APPEND CMAKE_PREFIX_PATH ${CUDAToolkit_BIN_DIR}/..) # cuDNN is often installed into the toolkit
  sheaf_require(CUDNN cudnn@9:)
  sheaf_require(CUDNNFrontend cudnn-frontend)
  sheaf_require(CUTLASS cutlass@4:)
endif()

if(sheaf_missing)
  list(JOIN sheaf_missing ", " names)
  list(JOIN sheaf_missing_in_spack " " specs)
  message(FATAL_ERROR "Not found, or too old: ${names}.\n"
                      "On Debian 12, run scripts/setup (for the CUDA libraries: scripts/setup cuda). "
                      "Elsewhere, add their folders to CMAKE_PREFIX_PATH, or install and load them with Spack:\n"
                      "  spack install ${specs}")
endif()
if(SHEAF_REQUIRE_KOKKOS_CUDA AND NOT Kokkos_ENABLE_CUDA)
  message(FATAL_ERROR "The Kokkos in ${Kokkos_DIR} was built without CUDA. Put one with CUDA in "
                      "CMAKE_PREFIX_PATH (spack install kokkos+cuda+wrapper), and configure with --fresh.")
endif()

if(Kokkos_DEVICES MATCHES "CUDA|HIP|SYCL")
  set(sheaf_on_gpu TRUE)
else()
  find_package(dnnl 3 CONFIG QUIET)
  if(NOT dnnl_FOUND)
    message(WARNING "oneDNN 3 was not found, so this build lacks the fast `cpu` backend. "
                    "Spack has it: spack install intel-oneapi-dnn")
  endif()
endif()

set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Sheaf calls MPI's C interface")
find_package(MPI 3 QUIET COMPONENTS CXX)
if(NOT MPI_FOUND)
  message(WARNING "MPI was not found, so this build runs on one rank. Spack has it: spack install openmpi")
elseif(SHEAF_ENABLE_CUDA)
  find_package(NCCL QUIET)
  if(NOT NCCL_FOUND)
    message(WARNING "NCCL was not found, so messages between GPUs go through the host, without graphs. "
                    "Spack has it: spack install nccl")
  endif()
endif()

# yaml-cpp's target gained its namespace in version 0.8.
if(NOT TARGET yaml-cpp::yaml-cpp)
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()
