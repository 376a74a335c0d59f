# Three kinds of file: kernels (.cu), host code (.cpp), and the adapters that include Kokkos (*_kokkos.cpp).
# Only the adapters need a CUDA build of Kokkos.
sheaf_glob(kernels *.cu)
sheaf_glob(host_code *.cpp)
sheaf_glob(adapters *_kokkos.cpp)
list(REMOVE_ITEM host_code ${adapters})
list(FILTER kernels EXCLUDE REGEX "/grouped_sm[^/]+$")

# Spelled out, since CMake 3.25 knows neither C++20 for nvcc nor architectures with a suffix.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_ARCHITECTURES OFF)
list(JOIN sheaf_warnings "," host_warnings)
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--extended-lambda;-Xcompiler=${host_warnings}>")

add_library(sheaf_cuda_needs INTERFACE)
target_link_libraries(sheaf_cuda_needs INTERFACE sheaf_base sheaf_backend_headers CUDA::cudart CUDA::cublasLt
                      CUDA::nvrtc CUDNN::CUDNN CUDNNFrontend::CUDNNFrontend CUTLASS::CUTLASS ${CMAKE_DL_LIBS})
target_compile_definitions(sheaf_cuda_needs INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)

set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

# sheaf_cuda_objects(NAME SOURCES ARCHITECTURE...)
function(sheaf_cuda_objects name sources)
  sheaf_library(${name} OBJECT SOURCES ${sources} PRIVATE sheaf_cuda_needs)
  foreach(architecture IN LISTS ARGN)
    target_compile_options(${name} PRIVATE --generate-code=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  set(kernel_objects ${kernel_objects} ${name} PARENT_SCOPE)
endfunction()
if(sheaf_kernel_architectures)
  sheaf_cuda_objects(sheaf_cuda_kernels "${kernels}" ${sheaf_kernel_architectures})
else()
  sheaf_cuda_objects(sheaf_cuda_kernels "${kernels}" 90a) # never launched, but the host code links to them
endif()

# CUTLASS's kernels are slow to compile, and each has instructions that only its own architectures know.
function(sheaf_grouped_kernels family pattern)
  set(architectures ${SHEAF_CUDA_ARCHITECTURES})
  list(FILTER architectures INCLUDE REGEX ${pattern})
  if(architectures)
    sheaf_glob(sources experts/grouped_${family}*.cu)
    sheaf_cuda_objects(sheaf_cuda_grouped_${family} "${sources}" ${architectures})
    set(kernel_objects ${kernel_objects} PARENT_SCOPE)
    list(TRANSFORM architectures REPLACE "^([0-9]+)a$" "SHEAF_GROUPED_SM\\1")
    set_property(SOURCE experts/grouped.cu APPEND PROPERTY COMPILE_DEFINITIONS ${architectures})
  endif()
endfunction()
sheaf_grouped_kernels(sm90 "^90a$")
sheaf_grouped_kernels(sm100 "^10[03]a$")

sheaf_library(sheaf_cuda_host OBJECT SOURCES ${host_code} PRIVATE sheaf_cuda_needs)
if(Kokkos_ENABLE_CUDA)
  sheaf_library(sheaf_cuda SOURCES ${adapters} PUBLIC sheaf_portable
                PRIVATE sheaf_cuda_needs ${kernel_objects} sheaf_cuda_host)
  set_property(TARGET sheaf_cuda PROPERTY LINKER_LANGUAGE CXX)
else()
  include(CheckKokkosKernels.cmake)
endif()
