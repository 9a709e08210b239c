# The fuzz targets are plain functions, which tests also call with inputs of their own.
file(GLOB target_sources CONFIGURE_DEPENDS tests/fuzz/targets/*.c)
add_library(fuzz_targets STATIC ${target_sources})
target_include_directories(fuzz_targets PUBLIC tests)
target_link_libraries(fuzz_targets PUBLIC quern_server)
target_link_options(fuzz_targets PUBLIC -Wl,--wrap=scheduler_submit,--wrap=form_parse)

if(QUERN_LIBFUZZER)
  add_executable(fuzz tests/fuzz/main.c tests/fuzz/mutate.c)
  set_target_properties(fuzz PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
  target_link_libraries(fuzz PRIVATE fuzz_targets ${QUERN_LIBFUZZER} stdc++)
  # Only clang can tell libFuzzer what an input reached. Arithmetic has nothing to tell.
  if(CMAKE_C_COMPILER_ID STREQUAL Clang)
    file(GLOB_RECURSE parser_sources src/api/*.c src/engine/*.c
         src/formats/*.c src/media/*.c src/models/*.c src/program/*.c
         src/tensor/gather.c src/tensor/unpack*.c src/text/*.c apps/server/*.c)
    set_property(SOURCE ${parser_sources} APPEND PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
    target_compile_definitions(quern_static PRIVATE FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION)
  endif()
endif()
