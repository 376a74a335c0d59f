# A project of its own: cmake -S . -B build -DCMAKE_PREFIX_PATH=WHERE_SHEAF_IS_INSTALLED
cmake_minimum_required(VERSION 3.25)
project(SheafExamples LANGUAGES CXX)

find_package(Sheaf REQUIRED)

foreach(example train_with_callback sharded_attention)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE Sheaf::sheaf)
endforeach()

enable_testing()
add_test(NAME sharded_attention COMMAND sharded_attention)
add_test(NAME train_with_callback COMMAND train_with_callback ${PROJECT_SOURCE_DIR}/tiny.yaml run)
add_test(NAME remove_last_run COMMAND ${CMAKE_COMMAND} -E rm -rf run)
set_tests_properties(remove_last_run PROPERTIES FIXTURES_SETUP no_run)
set_tests_properties(train_with_callback PROPERTIES FIXTURES_REQUIRED no_run
                     ENVIRONMENT XDG_CACHE_HOME=${PROJECT_BINARY_DIR}/cache)
