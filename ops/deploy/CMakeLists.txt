# Builds in a folder that `lit-shift export --format cpp` wrote, which has a part of ops/ as engine/.
cmake_minimum_required(VERSION 3.16)
project(lit_shift LANGUAGES CXX)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "The kernels use the vector types of GCC and Clang; got ${CMAKE_CXX_COMPILER_ID}.")
endif()
add_compile_options($<$<CONFIG:>:-O3>)  # without a build type, also inside another project
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)  # so that the example and the library can move together
set(CMAKE_UNITY_BUILD ON)  # most of the time would go to parsing the standard headers again
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
find_package(Threads REQUIRED)

include(engine/sources.cmake)
add_library(lit_shift SHARED ${engine} library/api.cpp library/classifier.cpp library/model_file.cpp
  library/preprocess.cpp library/thread_pool.cpp)
# Each of these turns on its own instruction set, so no -march is needed.
list(FILTER engine INCLUDE REGEX /micro/)
set_source_files_properties(${engine} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast SKIP_UNITY_BUILD_INCLUSION ON)
# The rest rounds where Pillow and torch do.
target_compile_options(lit_shift PRIVATE -ffp-contract=off)
set_target_properties(lit_shift PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
target_compile_definitions(lit_shift PRIVATE LIT_SHIFT_INFERENCE_ONLY)
target_include_directories(lit_shift PUBLIC include PRIVATE engine)
target_link_libraries(lit_shift PRIVATE Threads::Threads)

add_executable(classify example/classify.cpp example/image_file.cpp example/pnm.cpp example/orientation.cpp
  example/colour.cpp)
target_link_libraries(classify PRIVATE lit_shift)
foreach(codec JPEG PNG)
  find_package(${codec} QUIET)
  string(TOLOWER ${codec} name)
  if(${codec}_FOUND)
    target_sources(classify PRIVATE example/${name}.cpp)
    target_compile_definitions(classify PRIVATE HAVE_${codec})
    target_link_libraries(classify PRIVATE ${codec}::${codec})
  else()
    message(STATUS "Without lib${name}, the example will not read ${codec} files.")
  endif()
endforeach()
find_path(LCMS_HEADERS lcms2.h)
find_library(LCMS_LIBRARY lcms2)
if(LCMS_HEADERS AND LCMS_LIBRARY)
  target_compile_definitions(classify PRIVATE HAVE_LCMS)
  target_include_directories(classify PRIVATE ${LCMS_HEADERS})
  target_link_libraries(classify PRIVATE ${LCMS_LIBRARY})
else()
  message(STATUS "Without liblcms2, the example will not read photos that have a colour profile.")
endif()

install(TARGETS lit_shift)
install(FILES include/lit_shift.h TYPE INCLUDE)
