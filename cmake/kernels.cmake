# Finds a clang that compiles the GPU kernels to PTX, or else adds `kernels` to DUCT_LACKING. No
# CUDA toolkit is used, and the path keeps clang from finding one that it is too old for.
set(DUCT_PTX_FLAGS -x cuda --cuda-device-only -nocudainc -nocudalib --cuda-path=/nonexistent
    --cuda-gpu-arch=sm_75 -Xclang -target-feature -Xclang +ptx63 -std=c++17 -ffreestanding
    -ffp-contract=off -fno-strict-aliasing -O3 -S -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
file(GLOB DUCT_KERNEL_SOURCES CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/transform/gpu/kernels/*.c)

set(clang_failure "not wanted")
if(DUCT_KERNELS)
  set(names clang)
  foreach(release RANGE 30 14 -1)
    list(APPEND names clang-${release})
  endforeach()
  find_program(DUCT_CLANG NAMES ${names} DOC "The clang that compiles the GPU kernels")
  execute_process(COMMAND ${DUCT_CLANG} ${DUCT_PTX_FLAGS} -o - ${PROJECT_SOURCE_DIR}/src/transform/gpu/kernels/threads.h
                  RESULT_VARIABLE clang_failure OUTPUT_QUIET ERROR_QUIET)
endif()
if(clang_failure AND DUCT_KERNELS STREQUAL REQUIRED)
  message(FATAL_ERROR "The GPU kernels need clang 14 or newer, with its NVPTX target. On Debian or Ubuntu:\n"
                      "  sudo apt-get install clang")
elseif(clang_failure)
  list(APPEND DUCT_LACKING kernels)
  message(STATUS "No clang 14 (package clang) for the GPU kernels: the CPUs will do all decoding")
endif()

# Compiles all kernels as one unit.
function(add_ptx file)
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/kernels.cu)
  list(TRANSFORM DUCT_KERNEL_SOURCES REPLACE ".+/src/(transform/.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE lines)
  string(CONCAT lines ${lines})
  file(GENERATE OUTPUT ${unit} CONTENT "${lines}")
  # All that their layer may include, since DEPFILE needs CMake 3.20.
  file(GLOB_RECURSE headers ${PROJECT_SOURCE_DIR}/include/*.h ${PROJECT_SOURCE_DIR}/src/base/*.h
       ${PROJECT_SOURCE_DIR}/src/transform/*.h)
  add_custom_command(
    OUTPUT ${file}
    COMMAND ${DUCT_CLANG} ${DUCT_PTX_FLAGS} $<$<BOOL:${DUCT_WERROR}>:-Werror> -o ${file} ${unit}
    DEPENDS ${unit} ${DUCT_KERNEL_SOURCES} ${headers}
    COMMAND_EXPAND_LISTS VERBATIM)
endfunction()

# The same source for the CUDA double and the fuzzers. It is shared, so that dlsym finds the kernels.
function(add_host_kernels)
  add_library(host_kernels SHARED tests/doubles/host_kernels.c ${DUCT_KERNEL_SOURCES})
  target_include_directories(host_kernels PUBLIC include src tests)
  target_compile_options(host_kernels PRIVATE -ffp-contract=off -fno-strict-aliasing)
  target_link_libraries(host_kernels PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(host_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY tests/doubles)
endfunction()
