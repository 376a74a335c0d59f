# Finds every dependency, and names all the missing ones at once.

# sheaf_require(NAME SPACK_NAME [find_package's arguments...])
macro(sheaf_require name spack_name)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    list(APPEND sheaf_missing ${name})
    list(APPEND sheaf_missing_in_spack ${spack_name})
  endif()
endmacro()

# sheaf_optional(OPTION CONSEQUENCE NAME SPACK_NAME [find_package's arguments...]), as SHEAF_ENABLE_<OPTION> says.
macro(sheaf_optional option consequence name spack_name)
  if(SHEAF_ENABLE_${option} STREQUAL AUTO)
    find_package(${name} ${ARGN} QUIET)
    if(NOT ${name}_FOUND)
      message(WARNING "${option} was not found, so ${consequence}. In Spack it is ${spack_name}")
    endif()
  elseif(SHEAF_ENABLE_${option})
    sheaf_require(${name} ${spack_name} ${ARGN})
  else()
    set(${name}_FOUND FALSE)
  endif()
endmacro()

# sheaf_rule_out(OPTION NEED): fails if the option is ON although this build lacks what it needs.
function(sheaf_rule_out option need)
  if(SHEAF_ENABLE_${option} AND NOT SHEAF_ENABLE_${option} STREQUAL AUTO)
    message(SEND_ERROR "SHEAF_ENABLE_${option} needs ${need}.")
  endif()
endfunction()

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
sheaf_require(WebPDemux libwebp+libwebpdemux)
sheaf_require(GIF giflib 5.1)
sheaf_require(PCRE2 pcre2)
sheaf_require(utf8proc utf8proc)
sheaf_require(xxHash xxhash)
sheaf_require(ZLIB zlib)
sheaf_require(zstd zstd)
sheaf_optional(ARROW "this build reads no Parquet, Arrow or CSV file" Arrow
               arrow@21:+csv+ipc+parquet+brotli+lz4+snappy+zlib+zstd 21)
if(SHEAF_BUILD_TESTS)
  sheaf_require(Catch2 catch2@3.3: 3.3)
endif()
if(SHEAF_ENABLE_CUDA)
  enable_language(CUDA)
  sheaf_require(CUDAToolkit cuda@13: 13)
  list(APPEND CMAKE_PREFIX_PATH ${CUDAToolkit_BIN_DIR}/..) # cuDNN is often installed into the toolkit
  sheaf_require(CUDNN cudnn@9:)
  sheaf_require(CUDNNFrontend cudnn-frontend)
  sheaf_require(CUTLASS cutlass-headers)
endif()
if(Kokkos_ENABLE_HIP)
  sheaf_require(hip hip@7: CONFIG)
  sheaf_require(hipblaslt hipblaslt CONFIG)
endif()

if(Kokkos_DEVICES MATCHES "CUDA|HIP|SYCL")
  set(sheaf_on_gpu TRUE)
  sheaf_rule_out(ONEDNN "a Kokkos without a GPU backend")
else()
  # 3.4 brought deterministic products.
  sheaf_optional(ONEDNN "this build lacks the fast `cpu` backend" dnnl onednn@3.4: 3.4 CONFIG)
endif()
set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Sheaf calls MPI's C interface")
sheaf_optional(MPI "this build runs on one rank" MPI openmpi 3 COMPONENTS CXX)
if(SHEAF_ENABLE_CUDA AND MPI_FOUND)
  sheaf_optional(NCCL "messages between GPUs go through the host, without graphs" NCCL nccl)
elseif(Kokkos_ENABLE_HIP AND MPI_FOUND)
  sheaf_optional(NCCL "messages between GPUs go through the host, without graphs" rccl rccl CONFIG)
else()
  sheaf_rule_out(NCCL "MPI, and SHEAF_ENABLE_CUDA or a HIP build of Kokkos")
endif()

if(sheaf_missing)
  list(JOIN sheaf_missing ", " names)
  list(JOIN sheaf_missing_in_spack " " specs)
  message(FATAL_ERROR "Not found in a suitable version: ${names}.\n"
                      "On Debian 12, run scripts/setup (for the CUDA libraries: scripts/setup cuda). "
                      "Elsewhere, add their folders to CMAKE_PREFIX_PATH, or install and load them with Spack:\n"
                      "  spack repo add ${PROJECT_SOURCE_DIR}/spack/spack_repo/sheaf\n"
                      "  spack install ${specs}")
endif()
foreach(device IN LISTS SHEAF_KOKKOS_DEVICES)
  if(NOT device IN_LIST Kokkos_DEVICES)
    message(FATAL_ERROR "The Kokkos in ${Kokkos_DIR} was built without ${device}. Put one with ${device} in "
                        "CMAKE_PREFIX_PATH, and configure with --fresh. docs/clusters.md builds one with Spack.")
  endif()
endforeach()

# From version 12.2 on, fmt/core.h has fmt::format only if asked.
set_property(TARGET fmt::fmt APPEND PROPERTY INTERFACE_COMPILE_DEFINITIONS
             $<$<VERSION_GREATER_EQUAL:${fmt_VERSION},12>:FMT_DEPRECATED_HEAVY_CORE>)
# yaml-cpp's target gained its namespace in version 0.8.
if(NOT TARGET yaml-cpp::yaml-cpp)
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()
