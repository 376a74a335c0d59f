# The optimizer is much of a Catch2 file's compile time, and the tests spend their run time in the library.
add_compile_options($<$<CONFIG:Release>:-O1>)
string(APPEND CMAKE_CXX_STANDARD_LIBRARIES " ${SHEAF_TEST_STANDARD_LIBRARIES}")
include(Catch)

# Only this file knows the checkout's path, so the others compile the same in every checkout.
sheaf_library(sheaf_test_paths SOURCES support/paths.cpp PUBLIC sheaf_base Catch2::Catch2)
target_include_directories(sheaf_test_paths PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(sheaf_test_paths PRIVATE SHEAF_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           SHEAF_PROGRAM="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/sheaf")

sheaf_glob(support support/*.cpp)
list(FILTER support EXCLUDE REGEX "/(paths|ranks)\\.cpp$")
sheaf_library(sheaf_test_support SOURCES ${support} PUBLIC sheaf_test_paths sheaf_check sheaf_registry)
sheaf_library(sheaf_test_ranks SOURCES support/ranks.cpp PUBLIC sheaf_test_support)
sheaf_library(sheaf_test_session SOURCES train/session.cpp PUBLIC sheaf_train sheaf_test_support
              PRIVATE nlohmann_json::nlohmann_json)

# `launch RANKS PROGRAM...` runs a program on several ranks of this machine.
if(MPI_FOUND)
  configure_file(support/launch.in ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/launch @ONLY)
endif()

# sheaf_tests(FOLDER LIBRARY...): the program test_FOLDER, if the folder holds tests.
# With the library sheaf_test_ranks it is one test, on eight ranks.
function(sheaf_tests folder)
  sheaf_glob(sources ${folder}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/train/session\\.cpp$")
  if(NOT sources MATCHES "_test(_kokkos)?\\.cpp")
    return()
  endif()
  set(libraries ${ARGN} sheaf_test_paths nlohmann_json::nlohmann_json)
  set(with_kokkos ${sources})
  list(FILTER with_kokkos INCLUDE REGEX "_kokkos\\.cpp$")
  if(with_kokkos)
    list(REMOVE_ITEM sources ${with_kokkos})
    sheaf_library(test_${folder}_kokkos OBJECT KOKKOS SOURCES ${with_kokkos} PRIVATE ${libraries})
    list(APPEND libraries test_${folder}_kokkos)
  endif()
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE ${libraries})
  # Catch2 exits with 4 when every test that ran was skipped.
  if(NOT sheaf_test_ranks IN_LIST libraries)
    target_link_libraries(test_${folder} PRIVATE Catch2::Catch2WithMain)
    catch_discover_tests(test_${folder} TEST_PREFIX "${folder}: " DISCOVERY_MODE PRE_TEST
                         PROPERTIES SKIP_RETURN_CODE 4)
  elseif(MPI_FOUND)
    add_test(NAME "${folder}: on 8 ranks"
             COMMAND ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/launch 8 $<TARGET_FILE:test_${folder}>)
    set_tests_properties("${folder}: on 8 ranks" PROPERTIES SKIP_RETURN_CODE 4 TIMEOUT 600 PROCESSORS 8)
  else()
    add_test(NAME "${folder}: needs MPI" COMMAND sh -c "exit 4")
    set_tests_properties("${folder}: needs MPI" PROPERTIES SKIP_RETURN_CODE 4)
  endif()
endfunction()

sheaf_tests(core sheaf_core sheaf_test_support)
sheaf_tests(deck sheaf_deck)
sheaf_tests(data sheaf_data ZLIB::ZLIB zstd::zstd)
sheaf_tests(pack sheaf_pack)
sheaf_tests(checkpoint sheaf_checkpoint)
sheaf_tests(kernels sheaf_kernels sheaf_test_support)
sheaf_tests(backend sheaf_kernels sheaf_backend_headers sheaf_test_support)
if(TARGET sheaf_cpu)
  # With only AVX2, oneDNN has no bf16 product and the backend's own takes over.
  add_test(NAME "backend: products with only AVX2" COMMAND test_backend "*product *,products *")
  set_tests_properties("backend: products with only AVX2" PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2)
endif()
if(TARGET sheaf_cuda)
  # These tests also select the forms of a kernel that this GPU would not run by default.
  target_compile_definitions(test_backend PRIVATE SHEAF_WITH_CUDA)
  target_link_libraries(test_backend PRIVATE sheaf_cuda CUDA::cudart)
endif()
sheaf_tests(check sheaf_portable sheaf_test_support)
sheaf_tests(model sheaf_model sheaf_checkpoint sheaf_test_support)
sheaf_tests(train sheaf_test_session)
sheaf_tests(comm sheaf_test_ranks)
sheaf_tests(faults sheaf_registry)
add_dependencies(test_faults sheaf test_comm)
if(MPI_FOUND)
  target_compile_definitions(test_faults PRIVATE SHEAF_WITH_MPI)
  target_compile_definitions(test_comm PRIVATE SHEAF_WITH_MPI)
  target_link_libraries(test_comm PRIVATE sheaf_mpi)
endif()
sheaf_tests(parallel sheaf_test_ranks sheaf_test_session)
sheaf_tests(cli sheaf_deck sheaf_checkpoint sheaf_registry)
if(TARGET test_cli)
  add_dependencies(test_cli sheaf)
endif()
