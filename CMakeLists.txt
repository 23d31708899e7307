cmake_minimum_required(VERSION 3.20)

# For `make dist`. Zig's compiler can target an old glibc, and links in a private C++ runtime.
if(DEFINED ENV{TMSI_MANYLINUX})
  cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
  set(CMAKE_C_COMPILER python-zig cc -target ${processor}-linux-gnu.2.28)
  set(CMAKE_CXX_COMPILER python-zig c++ -target ${processor}-linux-gnu.2.28)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY) # or Zig builds a debug runtime too
endif()

project(tms_integrations LANGUAGES C CXX)

option(TMSI_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion $<$<BOOL:${TMSI_WERROR}>:-Werror>)

set(core ${CMAKE_CURRENT_SOURCE_DIR}/core_native)

# cuda.h and cudaTypedefs.h, from PyPI's CUDA runtime package or else from a toolkit.
find_package(Python COMPONENTS Interpreter)
if(Python_FOUND)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import nvidia; print(';'.join(nvidia.__path__), end='')"
    OUTPUT_VARIABLE nvidia_packages ERROR_QUIET)
endif()
find_path(TMSI_CUDA_INCLUDE cudaTypedefs.h REQUIRED
  HINTS ${nvidia_packages} ENV CUDA_HOME /usr/local/cuda
  PATH_SUFFIXES cu13/include cuda_runtime/include include)

file(READ ${core}/codec/format.h TMSI_FORMAT_SOURCE)
file(READ ${core}/codec/kernels.cu TMSI_KERNEL_SOURCE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  ${core}/codec/format.h ${core}/codec/kernels.cu)
configure_file(${core}/device/kernel_source.h.in kernel_source.h @ONLY)

find_package(Threads REQUIRED)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS ${core}/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/shim/[^/]*$")
add_library(tmsi_core SHARED ${core_sources})
target_include_directories(tmsi_core PUBLIC ${core}/include PRIVATE ${core} ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(tmsi_core SYSTEM PRIVATE ${TMSI_CUDA_INCLUDE})
target_link_libraries(tmsi_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(NOT DEFINED ENV{TMSI_MANYLINUX}) # so that one build still notices a missing #include
  target_precompile_headers(tmsi_core PRIVATE
    <algorithm> <chrono> <functional> <map> <memory> <mutex> <thread> <vector>)
endif()
# nodelete: torch keeps pointers to our callbacks until the process ends.
target_link_options(tmsi_core PRIVATE LINKER:--version-script=${core}/exports.map LINKER:-z,nodelete)

add_library(tmsi_hook SHARED ${core}/hook/preload.c ${core}/hook/upstream_functions.c)
target_include_directories(tmsi_hook PRIVATE ${core}/include)
target_link_libraries(tmsi_hook PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# The shim uses the C++ runtime that torch has loaded, so it is linked as C, without one.
add_library(tmsi_shim_objects OBJECT ${core}/shim/shim.cpp)
set_target_properties(tmsi_shim_objects PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_include_directories(tmsi_shim_objects PRIVATE ${core}/include)
add_library(tmsi_shim SHARED $<TARGET_OBJECTS:tmsi_shim_objects>)
set_target_properties(tmsi_shim PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(tmsi_shim PRIVATE ${CMAKE_DL_LIBS})
target_link_options(tmsi_shim PRIVATE LINKER:-z,nodelete)

# An editable install keeps the libraries in the checkout, where the package looks for them.
set(package tms_integrations)
if(SKBUILD_STATE STREQUAL "editable")
  set(package ${CMAKE_CURRENT_SOURCE_DIR}/tms_integrations)
endif()
install(TARGETS tmsi_core tmsi_hook tmsi_shim LIBRARY DESTINATION ${package}/_lib)
# Trainers look for the hook under these names.
foreach(suffix "" _cu12 _cu13)
  install(PROGRAMS $<TARGET_FILE:tmsi_hook> DESTINATION ${package}/compat/overlay
    RENAME torch_memory_saver_hook_mode_preload${suffix}.abi3.so)
endforeach()
