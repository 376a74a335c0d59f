include(${CMAKE_CURRENT_LIST_DIR}/paths.cmake)

# Programs keep the system's loader, so that they can be copied to a GPU machine. With the unpacked Catch2,
# the test programs need glibc 2.38 and GCC 14's libstdc++ there.
sheaf_quote(SHEAF_TEST_STANDARD_LIBRARIES ${sheaf_runtime_libraries})
