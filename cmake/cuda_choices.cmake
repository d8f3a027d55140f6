# Chooses the GPU architectures and the nvcc that suit this machine.

set(oldest_cuda 12.8)
# Machine code also runs on later minor versions, so 100 serves the B300 (103) and 120 serves the GB10 (121).
set(all_architectures 80 86 89 90 100 120)

# Returns what a command prints, or nothing if it is missing or fails.
function(output_of result)
  execute_process(COMMAND ${ARGN} OUTPUT_VARIABLE output RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 60)
  if(failed)
    set(output "")
  endif()
  set(${result} "${output}" PARENT_SCOPE)
endfunction()

# Returns the nearest of all_architectures for each supported GPU in this machine.
function(local_architectures result)
  output_of(report nvidia-smi --query-gpu=compute_cap --format=csv,noheader)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${report}")
  string(REPLACE "." "" capabilities "${capabilities}")
  set(found "")
  foreach(capability ${capabilities})
    set(nearest "")
    foreach(architecture ${all_architectures})
      if(architecture LESS_EQUAL capability)
        set(nearest ${architecture})
      endif()
    endforeach()
    list(APPEND found ${nearest})
  endforeach()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

# Returns the architectures to compile for, oldest first. A machine with no GPU may be building an image, or be
# a cluster's login node, so it compiles for all of them.
function(choose_architectures result)
  string(REGEX MATCHALL "[^;, ]+" chosen "${TIGON_CUDA_ARCHITECTURES}")
  if(chosen STREQUAL "")
    local_architectures(chosen)
  endif()
  if(chosen STREQUAL "" OR chosen STREQUAL "all")
    set(chosen ${all_architectures})
  endif()
  foreach(architecture ${chosen})
    if(NOT architecture MATCHES "^[0-9]+$" OR architecture LESS 80)
      message(FATAL_ERROR "TIGON_CUDA_ARCHITECTURES has '${architecture}'. Set it to 'all', or to compute "
        "capabilities from 80 on without their dots, such as '80;90'.")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  list(SORT chosen COMPARE NATURAL)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# Returns the nvcc from NVIDIA's Python packages, which is the one that Tigon is tested with. An installed toolkit
# takes its place if the packages are absent, or if the driver is too old for them.
function(choose_nvcc result)
  find_python_package(nvidia.cu13 package_dir)
  find_program(packaged nvcc PATHS ${package_dir} PATH_SUFFIXES bin NO_DEFAULT_PATH NO_CACHE)
  find_program(installed nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
  output_of(report nvidia-smi)
  string(REGEX MATCH "CUDA Version: ([0-9]+)" driver "${report}")
  set(driver_major "${CMAKE_MATCH_1}")

  set(too_new "")
  foreach(nvcc ${packaged} ${installed})
    output_of(banner ${nvcc} --version)
    if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)" OR CMAKE_MATCH_1 VERSION_LESS oldest_cuda)
      continue()
    elseif(driver AND CMAKE_MATCH_2 GREATER driver_major)
      list(APPEND too_new ${nvcc})
    else()
      set(${result} ${nvcc} PARENT_SCOPE)
      return()
    endif()
  endforeach()

  if(NOT too_new)
    message(FATAL_ERROR "Found no nvcc ${oldest_cuda} or later. Install pyproject.toml's build requirements, "
      "or set CUDACXX to a toolkit's nvcc. TIGON_CUDA=OFF builds for the CPU only.")
  elseif(NOT TIGON_CUDA_ARCHITECTURES)
    message(FATAL_ERROR "This machine's NVIDIA driver stops at CUDA ${driver_major}, so it could not run the kernels. "
      "Update it (CUDA 13 needs 580 or later), or set CUDACXX to the nvcc of a toolkit that it supports, from "
      "${oldest_cuda} on. To build for other machines, name their GPUs in TIGON_CUDA_ARCHITECTURES.")
  endif()
  list(GET too_new 0 nvcc)
  message(WARNING "This machine's NVIDIA driver is too old to run what ${nvcc} builds.")
  set(${result} ${nvcc} PARENT_SCOPE)
endfunction()
