# Halves the time that llama-cpp-python takes to build. CMake reads this file inside llama.cpp's
# project() call, when it is named in CMAKE_PROJECT_llama.cpp_INCLUDE.

# llama-cpp-python forces this library on in the cache, and never installs it. A variable wins.
set(LLAMA_BUILD_COMMON OFF)

# Compiles a library without optimisation, except for the files that are named.
function(optimise_only target)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  # The linker keeps the first copy of each template, so the optimised files must come first.
  list(REMOVE_ITEM sources ${ARGN})
  set_property(TARGET ${target} PROPERTY SOURCES ${ARGN} ${sources})
  list(TRANSFORM ARGN PREPEND ${folder}/ OUTPUT_VARIABLE optimised)
  set_source_files_properties(
    ${optimised} TARGET_DIRECTORY ${target}
    PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
  target_compile_options(${target} PRIVATE -O0)
  target_precompile_headers(
    ${target} PRIVATE <algorithm> <cmath> <functional> <map> <memory> <set> <sstream> <string>
    <unordered_map> <unordered_set> <vector>)
endfunction()

# ggml does the arithmetic, and stays optimised. Most of the rest only describes models' graphs.
function(make_lean)
  optimise_only(
    llama llama-vocab.cpp unicode.cpp llama-batch.cpp llama-context.cpp llama-graph.cpp)
  if(TARGET mtmd)
    optimise_only(mtmd mtmd-image.cpp)
  endif()
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    # Without this, ggml would call libllama's slow copies of the templates that both use.
    target_link_options(ggml-base PRIVATE -Wl,-Bsymbolic-functions)
    if(TARGET ggml-cpu)
      target_link_options(ggml-cpu PRIVATE -Wl,-Bsymbolic-functions)
    endif()
  endif()
endfunction()

if(NOT MSVC)
  cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL make_lean)
endif()
