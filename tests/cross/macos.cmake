# For Apple's chips, with the zig that ZIG names. It has macOS's C headers and a libc++ of its own.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER $ENV{ZIG} c++ -target aarch64-macos.14.0 -fno-sanitize=undefined)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_DISABLE_PRECOMPILE_HEADERS ON)
set(CMAKE_INSTALL_NAME_TOOL true)  # CMake insists on one, though nothing here is a shared library.
