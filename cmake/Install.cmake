# What `cmake --install` and CPack deliver.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
include(${CMAKE_CURRENT_LIST_DIR}/LinkClosure.cmake)

# The library is one archive, so that the folders' targets stay private.
sheaf_link_closure(sheaf_api)
list(TRANSFORM sheaf_parts REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE objects)
add_library(sheaf_archive STATIC ${objects})
set_target_properties(sheaf_archive PROPERTIES OUTPUT_NAME sheaf EXPORT_NAME sheaf LINKER_LANGUAGE CXX)
target_include_directories(sheaf_archive INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(sheaf_archive INTERFACE cxx_std_20)
# Users link the other libraries as files, and so need neither their headers nor their CMake packages.
foreach(library IN LISTS sheaf_externals)
  sheaf_runtime_file(library)
  target_link_libraries(sheaf_archive INTERFACE ${library})
endforeach()
target_link_libraries(sheaf_archive INTERFACE Kokkos::kokkos)
if(sheaf_runtime_links)
  # As a flag, since CMake warns of library files whose folder hides the system's, which is the aim here.
  target_link_libraries(sheaf_archive INTERFACE "-Wl,\"${sheaf_runtime_links},-rpath=${sheaf_runtime}\"")
endif()
add_library(Sheaf::sheaf ALIAS sheaf_archive)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Sheaf)
configure_file(${CMAKE_CURRENT_LIST_DIR}/SheafConfig.cmake.in SheafConfig.cmake @ONLY)
write_basic_package_version_file(SheafConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS sheaf_archive EXPORT SheafTargets)
install(EXPORT SheafTargets NAMESPACE Sheaf:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/SheafConfig.cmake ${PROJECT_BINARY_DIR}/SheafConfigVersion.cmake
        DESTINATION ${package_folder})
install(DIRECTORY include/ TYPE INCLUDE)

# The program is linked once more. To leave room for another search path in the first one, CMake would add an
# empty entry to it, and the loader takes that for the current folder.
add_executable(sheaf_program $<TARGET_OBJECTS:sheaf>)
target_link_libraries(sheaf_program PRIVATE $<TARGET_PROPERTY:sheaf,LINK_LIBRARIES>)
set_target_properties(sheaf_program PROPERTIES OUTPUT_NAME sheaf RUNTIME_OUTPUT_DIRECTORY to-install
                      LINKER_LANGUAGE CXX BUILD_WITH_INSTALL_RPATH ON)
if(sheaf_runtime_links)
  include(${CMAKE_CURRENT_LIST_DIR}/CarryRuntime.cmake)
else()
  set_property(TARGET sheaf_program PROPERTY INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS sheaf_program)
endif()

set(share ${CMAKE_INSTALL_DATADIR}/sheaf)
install(FILES README.md CHANGELOG.md DESTINATION ${share})
install(DIRECTORY perf/results DESTINATION ${share}/perf) # the manual shows its chart
install(DIRECTORY docs examples inputs DESTINATION ${share} USE_SOURCE_PERMISSIONS
        REGEX "/(examples|inputs)/(build|corpus|runs)$" EXCLUDE)
# The text that inputs/quickstart.yaml learns.
install(DIRECTORY backends src DESTINATION ${share} FILES_MATCHING REGEX "\\.([ch]pp|cuh?)$")
install(DIRECTORY tests/data tests/deck DESTINATION ${share}/tests FILES_MATCHING PATTERN *.cpp)

add_custom_target(installable DEPENDS sheaf_archive sheaf_program)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_NAME sheaf)
  set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
  # A native build may not run on another processor, so its name says what it is.
  set(CPACK_SYSTEM_NAME ${CMAKE_SYSTEM_PROCESSOR})
  if(SHEAF_NATIVE)
    string(APPEND CPACK_SYSTEM_NAME -native)
  endif()
  # CPack's source package would hold the build folders and runs; `git archive` makes a clean one.
  set(CPACK_SOURCE_GENERATOR "")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
