# Each public header compiles alone, with no path but include/. Only those about views may need Kokkos.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/include
     ${PROJECT_SOURCE_DIR}/include/*)
foreach(header IN LISTS headers)
  string(MAKE_C_IDENTIFIER ${header} name)
  if(header MATCHES "/(view|shard|attention)\\.hpp$")
    string(APPEND name _kokkos)
  endif()
  file(CONFIGURE OUTPUT alone/${name}.cpp CONTENT "#include <${header}>\n")
  list(APPEND alone ${CMAKE_CURRENT_BINARY_DIR}/alone/${name}.cpp)
endforeach()
add_library(sheaf_public_headers INTERFACE)
target_include_directories(sheaf_public_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
sheaf_library(test_headers_alone SOURCES ${alone} PRIVATE sheaf_public_headers)
add_dependencies(test_api test_headers_alone sheaf)

if(MPI_FOUND)
  sheaf_library(guest_main OBJECT KOKKOS SOURCES ../guest/main_kokkos.cpp PRIVATE sheaf_public_headers MPI::MPI_CXX)
  add_executable(guest)
  target_link_libraries(guest PRIVATE guest_main sheaf_api)
  add_dependencies(test_api guest)
endif()

# scripts/check-install builds the examples. This only tells the linter their flags.
file(GLOB examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/*.cpp)
sheaf_library(example_flags OBJECT KOKKOS SOURCES ${examples} PRIVATE sheaf_public_headers)
set_property(TARGET example_flags PROPERTY EXCLUDE_FROM_ALL ON)
