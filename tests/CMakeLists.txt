pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# Found by its name through LD_LIBRARY_PATH, as the real driver is.
add_library(cuda_double SHARED doubles/cuda_context.c doubles/cuda_memory.c doubles/cuda_stream.c)
set_target_properties(cuda_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/doubles)
target_include_directories(cuda_double PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(cuda_double PRIVATE Threads::Threads)
target_link_options(cuda_double PRIVATE LINKER:-z,nodelete)

add_library(test_support STATIC c/support.c c/support_gpu.c)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC tensorduct_objects PkgConfig::CMOCKA)

foreach(suite units format load engine storage gpu)
  add_executable(test_${suite} c/test_${suite}.c)
  target_link_libraries(test_${suite} PRIVATE test_support tensorduct_objects)
  add_test(NAME ${suite} COMMAND test_${suite})
  set_tests_properties(${suite} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
endforeach()

# Above, these use the machine's own GPU if it has one.
foreach(suite load gpu)
  add_test(NAME ${suite}_on_double COMMAND test_${suite})
  set_tests_properties(${suite}_on_double PROPERTIES TIMEOUT 300 ENVIRONMENT
    "LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/doubles;TENSORDUCT_TEST_NEED_GPU=1")
endforeach()
