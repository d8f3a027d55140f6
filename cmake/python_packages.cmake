find_package(Python REQUIRED COMPONENTS Interpreter)

# Returns a package's folder, or nothing if it is absent. It is not imported, which for torch takes seconds.
function(find_python_package package result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Returns the folder of a package that the build cannot do without.
function(python_package_dir package result)
  find_python_package(${package} folder)
  if(NOT folder)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no package ${package}. Install pyproject.toml's build requirements.")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
