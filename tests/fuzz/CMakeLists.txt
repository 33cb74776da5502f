add_library(fuzz_support STATIC exercise.c)
target_link_libraries(fuzz_support PUBLIC tensorduct_objects)

foreach(fuzzer files pickle shards tables urls)
  add_executable(fuzz_${fuzzer} fuzz_${fuzzer}.c)
  target_link_libraries(fuzz_${fuzzer} PRIVATE fuzz_support tensorduct_objects)
  target_link_options(fuzz_${fuzzer} PRIVATE -fsanitize=fuzzer)
endforeach()

add_executable(fuzz_decoders fuzz_decoders.c)
target_link_libraries(fuzz_decoders PRIVATE host_kernels tensorduct_objects)
target_link_options(fuzz_decoders PRIVATE -fsanitize=fuzzer)
