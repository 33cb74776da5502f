pkg_check_modules(CMOCKA REQUIRED IMPORTED_TARGET cmocka)

# The doubles are found by their names through LD_LIBRARY_PATH, as the real libraries are. That of
# CUDA has a folder to itself, so that the real libcufile can run on it.
set(doubles ${CMAKE_CURRENT_BINARY_DIR}/doubles)
function(add_double name folder)
  list(TRANSFORM ARGN PREPEND doubles/)
  add_library(${name}_double SHARED ${ARGN})
  set_target_properties(${name}_double PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${folder})
  target_include_directories(${name}_double PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name}_double PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${name}_double PRIVATE LINKER:-z,nodelete)
endfunction()
add_double(cuda ${doubles} cuda_context.c cuda_for_cufile.c cuda_kernels.c cuda_memory.c cuda_stream.c)
add_double(cufile ${doubles}/gds cufile.c cufile_paths.c gds_common.c)
add_double(fgds ${doubles}/gds fgds.c gds_common.c)
add_double(machine ${doubles}/machine machine.c)
add_double(udev ${doubles}/udev udev.c)
add_double(faults ${doubles}/faults faults.c)
add_double(interrupts ${doubles}/interrupts interrupts.c)
set_target_properties(cuda_double udev_double PROPERTIES SOVERSION 1)
set_target_properties(cufile_double PROPERTIES SOVERSION 0)
target_link_libraries(cuda_double PRIVATE host_kernels)
target_link_libraries(cufile_double PRIVATE cuda_double PkgConfig::DUCT_DEPENDENCIES)
target_link_libraries(fgds_double PRIVATE cuda_double)

add_library(test_support STATIC c/support.c c/support_formats.c c/support_gds.c c/support_gpu.c
            c/support_server.c c/support_bucket.c)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC tensorduct_objects PkgConfig::CMOCKA machine_double)

set(on_this_machine units update format load engine storage gpu file file_ranges queue codec torch save save_gpu
    zarr zarr_stores table rechunk indexes staging stream sweep process)
if(NOT curl IN_LIST DUCT_LACKING)
  list(APPEND on_this_machine addresses)
endif()
set(with_kernels "")
if(NOT kernels IN_LIST DUCT_LACKING AND NOT blosc IN_LIST DUCT_LACKING)
  set(with_kernels gpu_moves)
  if(NOT DUCT_LACKING MATCHES "zstd|lz4|isal")
    list(APPEND with_kernels gpu_decoders gpu_stages save_deferred)
  endif()
endif()
list(APPEND on_this_machine gpu_scratch ${with_kernels})
foreach(suite ${on_this_machine} gds_auto gds_drivers)
  add_executable(test_${suite} c/test_${suite}.c)
  target_link_libraries(test_${suite} PRIVATE test_support tensorduct_objects)
endforeach()
target_compile_definitions(test_table PRIVATE HAS_KERNELS=$<BOOL:${with_kernels}>)

file(STRINGS c/failing_calls.c wrapped REGEX "^WRAP\\(|^[a-z_]+ __wrap_")
list(TRANSFORM wrapped REPLACE "^(WRAP\\(|[a-z_]+ __wrap_)([a-z_0-9]+).*" "LINKER:--wrap=\\2")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS c/failing_calls.c)
foreach(suite zarr_stores table rechunk update sweep process)
  target_sources(test_${suite} PRIVATE c/failing_calls.c)
  target_link_options(test_${suite} PRIVATE ${wrapped})
endforeach()

# These use the machine's own GPU, libcufile and libfgds if it has them.
foreach(suite ${on_this_machine})
  add_test(NAME ${suite} COMMAND test_${suite})
  set_tests_properties(${suite} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77)
endforeach()

# GCC 12's sanitizers now and then misjudge where a loaded library's thread-local data lies, and the
# leak check then crashes (google/sanitizers#1322).
set(on_doubles
  ASAN_OPTIONS=intercept_tls_get_addr=0 TSAN_OPTIONS=intercept_tls_get_addr=0
  "LD_LIBRARY_PATH=${doubles}:${doubles}/gds" TENSORDUCT_TEST_NEED_GPU=1
  TENSORDUCT_TEST_NEED_ROUTES=cufile,fgds TENSORDUCT_TEST_MACHINE=modules,udev,pci,eight-fgds
  TENSORDUCT_CUFILE_LIBRARY=)
foreach(suite load gpu update staging file_ranges queue save save_gpu zarr table rechunk indexes gds_auto gds_drivers
        gpu_scratch ${with_kernels})
  add_test(NAME ${suite}_on_doubles COMMAND test_${suite})
  set_tests_properties(${suite}_on_doubles PROPERTIES TIMEOUT 900 ENVIRONMENT "${on_doubles}")
  if(suite IN_LIST on_this_machine)
    set_tests_properties(${suite} PROPERTIES LABELS also_on_doubles)
  endif()
endforeach()
set_tests_properties(sweep update_on_doubles PROPERTIES TIMEOUT 3600) # for `make test-sweeps`
add_test(NAME sweep_on_doubles COMMAND test_sweep *gpu)
set_tests_properties(sweep_on_doubles PROPERTIES TIMEOUT 900 ENVIRONMENT "${on_doubles}")
