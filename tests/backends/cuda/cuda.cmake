function(add_cuda_program name)
  add_executable(${name} ${ARGN} tests/backends/cuda/capabilities.c)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/tests)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_options(${name} PRIVATE -Wno-unused-parameter -Wno-missing-field-initializers)
  target_link_libraries(${name} PRIVATE test_support)
endfunction()

# These define every function of CUDA's runtime that is used, so the real one is not linked.
foreach(name launches devices)
  add_cuda_program(cuda_${name} tests/backends/cuda/${name}.c tests/backends/cuda/mock_runtime.c tests/backends/cuda/cubin.c)
endforeach()
add_test(NAME cuda_devices COMMAND cuda_devices)

# The tests that every device shares, for a real GPU that can pin no memory.
foreach(name ops repeatable feed recurrent)
  add_cuda_program(cuda_unpinned_${name} EXCLUDE_FROM_ALL tests/backends/test_${name}.c
                   tests/backends/cuda/unpinned.c)
  target_link_options(cuda_unpinned_${name} PRIVATE LINKER:--wrap=cudaHostAlloc,--wrap=cudaHostRegister)
  target_compile_definitions(cuda_unpinned_${name} PRIVATE QUERN_TEST_UNPINNED)
endforeach()

# The same tests, and the program, with the kernels compiled for the host and emulated. These objects
# define all that the real kernels and runtime do, so those are not linked.
enable_language(CXX)
file(GLOB emulator_sources CONFIGURE_DEPENDS tests/backends/cuda/emulated/*.c*)
set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-xc++;-O1;-w;-include;backends/cuda/emulated/instructions.h")
add_library(cuda_emulator OBJECT ${cuda_kernels} ${emulator_sources} tests/backends/emulator/threads.c)
target_include_directories(cuda_emulator PRIVATE src tests)
target_include_directories(cuda_emulator SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_features(cuda_emulator PRIVATE cxx_std_17)
target_compile_options(cuda_emulator PRIVATE -fno-strict-aliasing -Wno-missing-field-initializers)
foreach(name ops repeatable feed recurrent draw)
  add_cuda_program(cuda_emulated_${name} tests/backends/test_${name}.c $<TARGET_OBJECTS:cuda_emulator>)
endforeach()
foreach(name ops feed recurrent draw)
  add_test(NAME cuda_emulated_${name} COMMAND cuda_emulated_${name})
  set_tests_properties(cuda_emulated_${name} PROPERTIES ENVIRONMENT QUERN_TEST_DEVICE=cuda)
endforeach()
set_tests_properties(cuda_emulated_ops PROPERTIES COST 100) # the longest test starts first
# As on an A100, whose scales are multiplied out.
add_test(NAME cuda_emulated_hbm COMMAND cuda_emulated_ops products_in_every_encoding)
set_tests_properties(cuda_emulated_hbm PROPERTIES ENVIRONMENT "QUERN_TEST_DEVICE=cuda;QUERN_TEST_HBM=1")
# With the rounding of real tensor cores, which experts on the CPU reproduce.
add_test(NAME cuda_emulated_ampere COMMAND cuda_emulated_feed *the_cpu*)
add_test(NAME cuda_emulated_hopper COMMAND cuda_emulated_feed experts_on_the_cpu*)
set_tests_properties(cuda_emulated_ampere PROPERTIES ENVIRONMENT "QUERN_TEST_DEVICE=cuda;QUERN_TEST_SUMS=ampere")
set_tests_properties(cuda_emulated_hopper PROPERTIES ENVIRONMENT "QUERN_TEST_DEVICE=cuda;QUERN_TEST_SUMS=hopper;QUERN_TEST_HBM=1")
# With experts in integers.
add_test(NAME cuda_emulated_integer_ops COMMAND cuda_emulated_ops *expert*)
add_test(NAME cuda_emulated_integer_feed COMMAND cuda_emulated_feed *the_cpu*)
set_tests_properties(cuda_emulated_integer_ops cuda_emulated_integer_feed PROPERTIES
                     ENVIRONMENT "QUERN_TEST_DEVICE=cuda;QUERN_TEST_SUMS=ampere;QUERN_CUDA_EXPERTS=int8")
add_executable(quern_emulated EXCLUDE_FROM_ALL $<TARGET_PROPERTY:quern,SOURCES>
               $<TARGET_OBJECTS:cuda_emulator>)
foreach(property INCLUDE_DIRECTORIES COMPILE_DEFINITIONS LINK_LIBRARIES)
  get_target_property(value quern ${property})
  if(value)
    set_property(TARGET quern_emulated PROPERTY ${property} ${value})
  endif()
endforeach()
