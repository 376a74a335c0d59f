# Three kinds of file: kernels (.cu), host code (.cpp), and the adapters that include Kokkos (*_kokkos.cpp).
# Only the adapters need a CUDA build of Kokkos.
sheaf_glob(kernels *.cu)
sheaf_glob(host_code *.cpp)
sheaf_glob(adapters *_kokkos.cpp)
list(REMOVE_ITEM host_code ${adapters})

# Spelled out, since CMake 3.25 knows neither C++20 for nvcc nor architectures with a suffix.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_ARCHITECTURES OFF)
list(JOIN sheaf_warnings "," host_warnings)
set(nvcc_flags --expt-relaxed-constexpr --extended-lambda -Xcompiler=${host_warnings})
foreach(architecture IN LISTS SHEAF_CUDA_ARCHITECTURES)
  list(APPEND nvcc_flags --generate-code=arch=compute_${architecture},code=sm_${architecture})
endforeach()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")

add_library(sheaf_cuda_needs INTERFACE)
target_link_libraries(sheaf_cuda_needs INTERFACE sheaf_base sheaf_backend_headers CUDA::cudart CUDA::cublasLt
                      CUDA::nvrtc CUDNN::CUDNN CUDNNFrontend::CUDNNFrontend CUTLASS::CUTLASS ${CMAKE_DL_LIBS})
target_compile_definitions(sheaf_cuda_needs INTERFACE CUDNN_FRONTEND_SKIP_JSON_LIB)

set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)
sheaf_library(sheaf_cuda_kernels OBJECT SOURCES ${kernels} PRIVATE sheaf_cuda_needs)
sheaf_library(sheaf_cuda_host OBJECT SOURCES ${host_code} PRIVATE sheaf_cuda_needs)
if(Kokkos_ENABLE_CUDA)
  sheaf_library(sheaf_cuda SOURCES ${adapters} PUBLIC sheaf_portable
                PRIVATE sheaf_cuda_needs sheaf_cuda_kernels sheaf_cuda_host)
  set_property(TARGET sheaf_cuda PROPERTY LINKER_LANGUAGE CXX)
endif()
