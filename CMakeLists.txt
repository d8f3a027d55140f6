cmake_minimum_required(VERSION 3.26)
project(tigon LANGUAGES CXX)

set(TIGON_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc is found), ON or OFF")
set(TIGON_CUDA_ARCHITECTURES "80;86;89;90;100;120" CACHE STRING "GPUs to compile for; later ones use the last one's PTX")
option(TIGON_BUILD_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

include(cmake/python_packages.cmake)

# Everything that knows nothing of torch.
file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/*/*.cpp csrc/batch/*.cpp csrc/plan/*.cpp csrc/plan/*/*.cpp)
add_library(tigon_core STATIC ${kernel_sources})
target_include_directories(tigon_core PUBLIC csrc)
# Kernels view one buffer as elements and as packs of them.
target_compile_options(tigon_core PUBLIC
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-strict-aliasing;-fno-math-errno;-fopenmp-simd>")
include(cmake/cuda.cmake)

file(GLOB_RECURSE op_sources CONFIGURE_DEPENDS csrc/ops/*.cpp)
add_library(tigon SHARED ${op_sources})
python_package_dir(torch torch_dir)
find_library(torch_cpu torch_cpu PATHS ${torch_dir}/lib NO_DEFAULT_PATH NO_CACHE REQUIRED)
target_include_directories(tigon SYSTEM PRIVATE ${torch_dir}/include)
target_compile_definitions(tigon PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_link_libraries(tigon PRIVATE tigon_core ${torch_cpu} ${CMAKE_DL_LIBS})
# Our CUDA runtime stays private, and libtorch is whichever one Python has already loaded.
target_link_options(tigon PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined $<$<CONFIG:Release>:-s>)
set_target_properties(tigon PROPERTIES SKIP_BUILD_RPATH ON)
install(TARGETS tigon LIBRARY DESTINATION tigon)

if(TIGON_BUILD_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(tigon_tests ${test_sources})
  target_include_directories(tigon_tests PRIVATE tests/cpp)
  target_link_libraries(tigon_tests PRIVATE tigon_core GTest::gmock_main)
  add_test(NAME tigon_tests COMMAND tigon_tests)
endif()
