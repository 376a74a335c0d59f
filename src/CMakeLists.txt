# `core` is two libraries, so that the folders which never touch a device build without Kokkos.
sheaf_glob(base_sources core/*.cpp)
sheaf_glob(device_sources core/device*.cpp core/*_kokkos.cpp)
list(REMOVE_ITEM base_sources ${device_sources})

add_library(sheaf_headers INTERFACE)
target_include_directories(sheaf_headers INTERFACE ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
sheaf_library(sheaf_base SOURCES ${base_sources} PUBLIC sheaf_headers fmt::fmt Threads::Threads)
sheaf_library(sheaf_core KOKKOS SOURCES ${device_sources} PUBLIC sheaf_base)

# Likewise a model's spec, which decks hold, is apart from its layers.
sheaf_glob(layer_sources model/*.cpp)
list(FILTER layer_sources EXCLUDE REGEX "/model/(spec|tuning)\\.cpp$")
sheaf_library(sheaf_spec SOURCES model/spec.cpp model/tuning.cpp PUBLIC sheaf_base)

set(json nlohmann_json::nlohmann_json)
sheaf_folder(io PUBLIC sheaf_base PRIVATE ${json} simdjson::simdjson xxHash::xxHash ZLIB::ZLIB zstd::zstd)
sheaf_folder(config PUBLIC sheaf_base PRIVATE yaml-cpp::yaml-cpp)
sheaf_folder(families PUBLIC sheaf_spec sheaf_config)
sheaf_folder(tokenizer PUBLIC sheaf_io PRIVATE ${json} simdjson::simdjson PCRE2::PCRE2 utf8proc::utf8proc xxHash::xxHash)
sheaf_folder(deck PUBLIC sheaf_families PRIVATE sheaf_tokenizer yaml-cpp::yaml-cpp)
sheaf_folder(chat PUBLIC sheaf_deck sheaf_tokenizer PRIVATE ${json} utf8proc::utf8proc)

# Arrow's headers compile slowly, so only the readers of tables see them.
sheaf_glob(data_sources data/*.cpp)
if(Arrow_FOUND)
  sheaf_glob(table_sources data/formats/arrow/*.cpp)
  sheaf_library(sheaf_tables OBJECT SOURCES ${table_sources} PRIVATE sheaf_deck ${json} Arrow::Arrow)
  list(FILTER data_sources EXCLUDE REGEX "/formats/without_arrow\\.cpp$")
  list(APPEND data_sources $<TARGET_OBJECTS:sheaf_tables>)
  set(arrow $<LINK_ONLY:Arrow::Arrow>)
endif()
list(FILTER data_sources EXCLUDE REGEX "/formats/arrow/[^/]+$")
sheaf_library(sheaf_data SOURCES ${data_sources} PUBLIC sheaf_chat PRIVATE ${json} ${arrow} simdjson::simdjson
              xxHash::xxHash JPEG::JPEG PNG::PNG GIF::GIF WebPDemux::WebPDemux)

sheaf_folder(pack PUBLIC sheaf_data)
sheaf_folder(backend PUBLIC sheaf_core)
sheaf_folder(kernels KOKKOS PUBLIC sheaf_backend PRIVATE Kokkos::kokkoskernels)
sheaf_folder(check PUBLIC sheaf_kernels)
sheaf_folder(parallel PUBLIC sheaf_kernels sheaf_registry)
sheaf_library(sheaf_model SOURCES ${layer_sources} PUBLIC sheaf_spec sheaf_parallel)
sheaf_folder(optim PUBLIC sheaf_model sheaf_deck)
sheaf_folder(checkpoint PUBLIC sheaf_io PRIVATE sheaf_data ${json} simdjson::simdjson xxHash::xxHash)
sheaf_folder(report PUBLIC sheaf_io PRIVATE sheaf_registry sheaf_deck ${json} utf8proc::utf8proc)
sheaf_folder(batch PUBLIC sheaf_pack sheaf_parallel)
sheaf_folder(engine PUBLIC sheaf_batch sheaf_optim sheaf_checkpoint PRIVATE xxHash::xxHash)
sheaf_folder(train PUBLIC sheaf_engine sheaf_report PRIVATE sheaf_check ${json} xxHash::xxHash)
sheaf_folder(tools PUBLIC sheaf_train PRIVATE ${json})
sheaf_folder(api PRIVATE sheaf_train)

sheaf_glob(cli_sources cli/*.cpp)
add_executable(sheaf ${cli_sources})
target_link_libraries(sheaf PRIVATE sheaf_tools sheaf_check CLI11::CLI11 ${json})

# Compilers fuse the norms' multiply-adds by their heuristics, so any edit nearby would move a gradient's last bit.
if(Kokkos_ENABLE_CUDA AND Kokkos_CXX_COMPILER_ID STREQUAL NVIDIA)
  set_property(SOURCE kernels/norm.cpp PROPERTY COMPILE_OPTIONS --fmad=false)
else()
  set_property(SOURCE kernels/norm.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=off)
endif()

if(Kokkos_ENABLE_CUDA OR Kokkos_ENABLE_HIP)
  sheaf_glob(tiled_sources kernels/tiled_*.cpp)
  set_property(SOURCE ${tiled_sources} PROPERTY COMPILE_DEFINITIONS
               SHEAF_MATRIX_CORES="$<IF:$<BOOL:${Kokkos_ENABLE_HIP}>,hip,cuda>/matrix_cores.hpp")
  set_property(SOURCE ${tiled_sources} PROPERTY INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR}/backends)
endif()
