add_executable(demo demo.c)
target_link_libraries(demo PRIVATE tensorduct::static Threads::Threads)

add_executable(load_tensor load_tensor.c)
target_link_libraries(load_tensor PRIVATE tensorduct::tensorduct)
