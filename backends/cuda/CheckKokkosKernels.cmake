# Sends Sheaf's Kokkos kernels through nvcc although Kokkos was built for the host. Its headers hold every
# backend, and only three generated ones choose. The objects cannot be linked.
set(choice ${CMAKE_CURRENT_BINARY_DIR}/kokkos_choice)
function(sheaf_choose_backend part header)
  file(CONFIGURE OUTPUT ${choice}/KokkosCore_Config_${part}Backend.hpp
       CONTENT "#pragma once\n#include_next <KokkosCore_Config_${part}Backend.hpp>\n#include <${header}>\n")
endfunction()
sheaf_choose_backend(Setup setup/Kokkos_Setup_Cuda.hpp)
sheaf_choose_backend(Fwd fwd/Kokkos_Fwd_CUDA.hpp)
sheaf_choose_backend(Declare decl/Kokkos_Declare_CUDA.hpp)

set(src ${PROJECT_SOURCE_DIR}/src)
sheaf_glob(sources ${src}/kernels/*.cpp ${src}/core/device*.cpp)
set_property(SOURCE ${sources} PROPERTY LANGUAGE CUDA)
# For the oldest GPU that `portable` has matrix cores on.
sheaf_cuda_objects(sheaf_cuda_portable "${sources}" 80)
target_link_libraries(sheaf_cuda_portable PRIVATE Kokkos::kokkoskernels)
target_include_directories(sheaf_cuda_portable SYSTEM BEFORE PRIVATE ${choice})
target_compile_definitions(sheaf_cuda_portable PRIVATE KOKKOS_ENABLE_CUDA KOKKOS_ARCH_AMPERE80
                           KOKKOS_ARCH_NVIDIA_GPU=80 DESUL_ATOMICS_ENABLE_CUDA
                           SHEAF_MATRIX_CORES="cuda/matrix_cores.hpp")
target_compile_options(sheaf_cuda_portable PRIVATE $<$<BOOL:${Kokkos_ENABLE_OPENMP}>:-Xcompiler=-fopenmp>)
