cmake_minimum_required(VERSION 3.20)
project(quern VERSION 1.0.0 LANGUAGES C)

if(WIN32 OR CYGWIN OR MSYS)
  message(FATAL_ERROR "Windows is not supported; build Quern for Linux, inside WSL 2")
endif()

option(QUERN_CUDA "Build the CUDA back end when nvcc is found" ON)
option(QUERN_TESTS "Build the tests" ON)
option(QUERN_WERROR "Treat warnings as errors" OFF)
option(QUERN_PORTABLE "Link the library's dependencies statically, to copy the build elsewhere" OFF)
option(QUERN_BUNDLED "Build for the archive of `make dist`" OFF)
set(QUERN_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")
set(QUERN_LIBFUZZER "" CACHE FILEPATH "libFuzzer's archive, to build tests/fuzz")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# No contraction: every fused multiply-add is written out, so results do not depend on the compiler.
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wvla;-ffp-contract=off>"
                    "$<$<COMPILE_LANGUAGE:C>:-fno-math-errno;-fno-trapping-math>")
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
if(QUERN_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Werror>")
endif()
if(QUERN_TESTS) # assertions are on wherever the tests are built
  add_compile_options(-UNDEBUG)
endif()
if(QUERN_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C>:-fsanitize=${QUERN_SANITIZE};-fno-sanitize-recover=all;-g1;-O1>")
  add_link_options(-fsanitize=${QUERN_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARY_DEPS REQUIRED json-c libpcre2-8 libutf8proc libxxhash)
if(QUERN_PORTABLE)
  list(TRANSFORM LIBRARY_DEPS_LINK_LIBRARIES REPLACE "\\.so$" ".a")
  # Codec libraries that are copied beside the programs are found there, and so are theirs.
  set(CMAKE_BUILD_RPATH $ORIGIN)
  add_link_options(LINKER:--disable-new-dtags)
endif()
# Only the codecs' headers are needed here: each library is opened when a file calls for it.
if(NOT CMAKE_CROSSCOMPILING)
  pkg_check_modules(CODECS REQUIRED libjpeg libpng16 libwebp libheif libexif sndfile libmpg123 soxr
                    libavformat libavcodec libavutil)
  find_path(GIF_INCLUDE_DIR gif_lib.h REQUIRED) # giflib has no file for pkg-config
  list(APPEND LIBRARY_DEPS_INCLUDE_DIRS ${CODECS_INCLUDE_DIRS} ${GIF_INCLUDE_DIR})
endif()

if(APPLE) # elsewhere iconv is part of the C library
  list(APPEND LIBRARY_DEPS_LINK_LIBRARIES iconv)
  list(APPEND LIBRARY_DEPS_LDFLAGS -liconv)
endif()

# The library's objects. Tests link them directly to reach functions that are not exported.
file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/backends/(cpu|cuda|metal|vulkan)/") # added below
if(APPLE)
  list(FILTER library_sources EXCLUDE REGEX "/system_linux\\.c$")
else()
  list(FILTER library_sources EXCLUDE REGEX "/system_macos\\.c$")
endif()
add_library(quern_static STATIC ${library_sources})
set_target_properties(quern_static PROPERTIES OUTPUT_NAME quern_internal)
target_include_directories(quern_static PUBLIC include src)
target_include_directories(quern_static SYSTEM PUBLIC ${LIBRARY_DEPS_INCLUDE_DIRS})
target_link_libraries(quern_static PUBLIC ${LIBRARY_DEPS_LINK_LIBRARIES} Threads::Threads m
                      ${CMAKE_DL_LIBS})

include(src/backends/cpu/cpu.cmake)
include(src/backends/cuda/cuda.cmake)
include(src/backends/shader/shader.cmake)
include(src/backends/metal/metal.cmake)
include(src/backends/vulkan/vulkan.cmake)
include(src/check/check.cmake)
include(apps/apps.cmake)
include(bench/bench.cmake)
include(packaging/packaging.cmake)
if(QUERN_TESTS)
  enable_testing()
  include(tests/tests.cmake)
endif()
