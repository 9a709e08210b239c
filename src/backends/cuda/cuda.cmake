if(NOT QUERN_CUDA)
  return()
endif()
find_package(CUDAToolkit QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "No nvcc of CUDA 12.4 or later was found, so the CUDA back end is left out")
  return()
elseif(CUDAToolkit_VERSION VERSION_LESS 12.4)
  message(WARNING "${CUDAToolkit_NVCC_EXECUTABLE} is of CUDA ${CUDAToolkit_VERSION}, and the CUDA "
                  "back end needs 12.4 or later, so it is left out")
  return()
endif()

# The first release of CUDA for each GPU that 12.4 does not know.
set(first_cuda_100 12.8)
set(first_cuda_120 12.8)
set(first_cuda_103 12.9)
set(first_cuda_121 12.9)
set(first_cuda_88 13.0)
set(first_cuda_110 13.0)

# sm_80 code also runs on sm_86 and sm_89, and sm_120 code on sm_121. Other GPUs after Hopper
# compile the PTX when they first start. An older nvcc's PTX for Hopper does not suit them.
if(CUDAToolkit_VERSION VERSION_LESS first_cuda_120)
  set(later_gpus 80-virtual)
else()
  set(later_gpus 120-real 90-virtual)
endif()
set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real ${later_gpus} CACHE STRING
    "GPU architectures to compile for: numbers, each perhaps with -real or -virtual")

execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known_gpus)
foreach(architecture ${CMAKE_CUDA_ARCHITECTURES})
  string(REGEX MATCH "^[0-9]+" number ${architecture})
  if(NOT number OR number LESS 75)
    message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES has '${architecture}', but takes numbers from 75 "
                        "on, such as 89 for compute capability 8.9")
  elseif(NOT known_gpus MATCHES "sm_${number}\n")
    set(needed "a release of CUDA that does")
    if(DEFINED first_cuda_${number})
      set(needed "CUDA ${first_cuda_${number}} or later")
    endif()
    message(FATAL_ERROR "${CUDAToolkit_NVCC_EXECUTABLE} is of CUDA ${CUDAToolkit_VERSION}, which "
                        "does not know sm_${number} GPUs. Install ${needed}, put its nvcc first on "
                        "the PATH and run 'make clean'. Or build without CUDA: 'make CUDA=OFF', or "
                        "-DQUERN_CUDA=OFF for CMake.")
  endif()
endforeach()

# No contraction, as in C: a function inlined into two kernels must give both the same bits.
set(cuda_flags -std=c++17 -O2 --fmad=false -I${CMAKE_SOURCE_DIR}/src
    -Xcompiler=-fPIC,-fvisibility=hidden,-fno-exceptions,-fno-threadsafe-statics)
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND cuda_flags -ccbin ${CMAKE_CUDA_HOST_COMPILER})
endif()
if(QUERN_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
foreach(architecture ${CMAKE_CUDA_ARCHITECTURES})
  string(REGEX REPLACE "-.*" "" number ${architecture})
  if(NOT architecture MATCHES "-virtual$")
    string(REGEX REPLACE "^90$" "90a" real ${number}) # only sm_90a has wgmma
    list(APPEND cuda_targets -gencode=arch=compute_${real},code=sm_${real})
  endif()
  if(NOT architecture MATCHES "-real$")
    list(APPEND cuda_targets -gencode=arch=compute_${number},code=compute_${number})
  endif()
endforeach()

# nvcc is called directly: with CUDA as a language, CMake would link every program as C++.
file(GLOB cuda_kernels CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*.cu)
function(compile_kernels objects suffix)
  foreach(kernel ${cuda_kernels})
    get_filename_component(name ${kernel} NAME)
    set(object ${CMAKE_BINARY_DIR}/CMakeFiles/${name}${suffix})
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} ${CUDAToolkit_NVCC_EXECUTABLE} ${cuda_flags} ${ARGN}
              -MD -MF ${object}.d -c ${kernel} -o ${object}
      DEPENDS ${kernel}
      DEPFILE ${object}.d
      COMMENT "Building CUDA kernels ${name}${suffix}"
      VERBATIM)
    list(APPEND compiled ${object})
  endforeach()
  set(${objects} ${compiled} PARENT_SCOPE)
endfunction()

file(GLOB cuda_host_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
list(REMOVE_ITEM cuda_host_sources ${CMAKE_CURRENT_LIST_DIR}/profile.c)
add_library(cuda_host OBJECT ${cuda_host_sources})
target_include_directories(cuda_host PRIVATE src)
target_link_libraries(cuda_host PRIVATE CUDA::cudart_static)
compile_kernels(cuda_sources .o ${cuda_targets})
list(APPEND cuda_sources $<TARGET_OBJECTS:cuda_host> ${CMAKE_CURRENT_LIST_DIR}/profile.c)

# A program has one machine code of a kernel for each GPU. So each profile is a whole copy of the back
# end, with an older architecture's kernels compiled for Hopper, and one symbol left to open it by.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "^90(-real)?$")
  set(default_profiles 75 80 90)
endif()
set(QUERN_CUDA_PROFILES "${default_profiles}" CACHE STRING
    "Architectures whose kernels a Hopper GPU can run in the place of its own: 75, 80 and 90")
foreach(code ${QUERN_CUDA_PROFILES})
  compile_kernels(objects .${code}.o -gencode=arch=compute_${code},code=sm_90)
  set(copy ${CMAKE_BINARY_DIR}/CMakeFiles/cuda_profile_${code}.o)
  add_custom_command(
    OUTPUT ${copy}
    COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o ${copy} ${objects} $<TARGET_OBJECTS:cuda_host>
    COMMAND ${CMAKE_OBJCOPY} --redefine-sym cuda_open_code=cuda_open_code_${code}
            --keep-global-symbol cuda_open_code_${code} ${copy}
    DEPENDS ${objects} cuda_host $<TARGET_OBJECTS:cuda_host>
    COMMAND_EXPAND_LISTS VERBATIM)
  list(APPEND cuda_sources ${copy})
  set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/profile.c APPEND PROPERTY COMPILE_DEFINITIONS
               QUERN_CUDA_PROFILE_${code})
endforeach()

target_sources(quern_static PRIVATE ${cuda_sources})
target_compile_definitions(quern_static PUBLIC QUERN_HAS_CUDA)
target_link_libraries(quern_static PRIVATE CUDA::cudart_static)
