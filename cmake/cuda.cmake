# Adds the CUDA kernels to tigon_core, unless TIGON_CUDA is off. Anything that keeps them from being built is
# an error, because pip shows a build's warnings only when it fails.
if(NOT TIGON_CUDA AND NOT TIGON_CUDA STREQUAL "")
  message(STATUS "Building Tigon for the CPU only. TIGON_CUDA=ON adds the GPU kernels.")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/cuda_choices.cmake)
choose_architectures(architectures)
if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  choose_nvcc(CMAKE_CUDA_COMPILER)
endif()
# The packaged nvcc looks for the CUDA runtime in lib64, but the packages install it in lib.
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} -L\"${CMAKE_MATCH_1}/lib\"")
endif()

# Hopper's own instructions need the sm_90a target, which is chosen file by file below.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS oldest_cuda)
  message(FATAL_ERROR "Tigon needs CUDA ${oldest_cuda} or later, but ${CMAKE_CUDA_COMPILER} is ${CMAKE_CUDA_COMPILER_VERSION}.")
endif()

message(STATUS "Building the GPU kernels for ${architectures} with ${CMAKE_CUDA_COMPILER}")
foreach(architecture ${architectures})
  list(APPEND portable_targets -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
list(GET architectures -1 newest)
list(APPEND portable_targets -gencode=arch=compute_${newest},code=compute_${newest})

file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS csrc/*.cu)
file(GLOB hopper_sources CONFIGURE_DEPENDS csrc/kernels/*/sm90/*.cu)
list(REMOVE_ITEM portable_sources ${hopper_sources})
set_source_files_properties(${portable_sources} PROPERTIES COMPILE_OPTIONS "${portable_targets}")
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)

python_package_dir(cutlass_library cutlass_dir)
set_target_properties(tigon_core PROPERTIES CUDA_ARCHITECTURES OFF CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static)
target_sources(tigon_core PRIVATE ${portable_sources} ${hopper_sources})
target_include_directories(tigon_core SYSTEM PRIVATE ${cutlass_dir}/source/include)
target_compile_definitions(tigon_core PUBLIC TIGON_WITH_CUDA)
target_compile_options(tigon_core PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xfatbin=-compress-all;-Xcompiler=-fvisibility=hidden>")

# cuDNN is used through its header-only frontend, which calls the copy that torch has loaded. Nothing links it.
python_package_dir(nvidia.cudnn cudnn_dir)
python_package_dir(cudnn frontend_dir)
file(GLOB cudnn_sources CONFIGURE_DEPENDS csrc/kernels/*/cudnn/*.cpp)
set(cudnn_options -O1)  # The frontend only describes work, and is slow to optimise.
foreach(folder ${frontend_dir}/../include ${cudnn_dir}/include ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  list(APPEND cudnn_options -isystem${folder})
endforeach()
set_source_files_properties(${cudnn_sources} PROPERTIES COMPILE_OPTIONS "${cudnn_options}"
  COMPILE_DEFINITIONS "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING;CUDNN_FRONTEND_SKIP_JSON_LIB")
target_sources(tigon_core PRIVATE ${cudnn_sources})
