add_library(sheaf_backend_headers INTERFACE)
target_include_directories(sheaf_backend_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})

sheaf_folder(portable KOKKOS PUBLIC sheaf_kernels sheaf_backend_headers PRIVATE Kokkos::kokkoskernels)
include(portable/CheckGemm.cmake)
if(dnnl_FOUND)
  sheaf_folder(cpu KOKKOS PUBLIC sheaf_portable PRIVATE DNNL::dnnl)
endif()
if(SHEAF_ENABLE_CUDA)
  add_subdirectory(cuda)
endif()
if(Kokkos_ENABLE_HIP)
  add_library(sheaf_hip_as_cuda INTERFACE)
  target_include_directories(sheaf_hip_as_cuda INTERFACE hip/as_cuda)
  target_link_libraries(sheaf_hip_as_cuda INTERFACE hip::host)
  # Unlike CUDA, HIP warns of a status that a destructor ignores.
  target_compile_options(sheaf_hip_as_cuda INTERFACE -Wno-unused-value)
  sheaf_glob(hip_sources hip/*.cpp)
  sheaf_library(sheaf_hip SOURCES ${hip_sources} cuda/stream.cpp PUBLIC sheaf_portable
                PRIVATE sheaf_hip_as_cuda roc::hipblaslt)
endif()

# The cuda backend's plans, which need no CUDA.
sheaf_folder(projected PUBLIC sheaf_portable)

sheaf_folder(single PUBLIC sheaf_backend sheaf_backend_headers)
if(MPI_FOUND)
  sheaf_folder(mpi PUBLIC sheaf_single PRIVATE MPI::MPI_CXX)
  target_compile_options(sheaf_mpi PRIVATE $<$<CONFIG:Release>:-O3>)
  if(NCCL_FOUND AND TARGET sheaf_cuda)
    sheaf_folder(nccl PUBLIC sheaf_mpi PRIVATE sheaf_cuda CUDA::cudart NCCL::NCCL)
  elseif(rccl_FOUND)
    sheaf_folder(nccl PUBLIC sheaf_mpi PRIVATE sheaf_hip sheaf_hip_as_cuda rccl)
  elseif(NCCL_FOUND)
    # Compiled and not linked, as backends/cuda is.
    sheaf_folder(nccl OBJECT PRIVATE sheaf_base sheaf_backend_headers CUDA::cudart NCCL::NCCL)
    add_dependencies(sheaf_cuda_host sheaf_nccl)
  endif()
endif()

sheaf_library(sheaf_registry SOURCES registry.cpp PUBLIC sheaf_backend
              PRIVATE sheaf_check sheaf_portable sheaf_projected sheaf_single)
target_compile_definitions(sheaf_registry PRIVATE SHEAF_VERSION="${PROJECT_VERSION}"
                           SHEAF_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
foreach(backend cpu cuda hip mpi nccl)
  if(TARGET sheaf_${backend})
    get_target_property(type sheaf_${backend} TYPE)
    if(type STREQUAL STATIC_LIBRARY)
      string(TOUPPER SHEAF_WITH_${backend} macro)
      target_compile_definitions(sheaf_registry PRIVATE ${macro})
      target_link_libraries(sheaf_registry PRIVATE sheaf_${backend})
    endif()
  endif()
endforeach()
