find_package(Python REQUIRED COMPONENTS Interpreter)

# Finds a package's folder without importing it, which for torch takes seconds.
function(python_package_dir package result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no package ${package}. Install pyproject.toml's build requirements.")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()
