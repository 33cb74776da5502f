# Sets DUCT_MODULES to the pkg-config modules in use, and makes PkgConfig::DUCT_DEPENDENCIES.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(PkgConfig)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(JSON_C QUIET json-c>=0.15)
endif()
if(NOT JSON_C_FOUND)
  message(FATAL_ERROR "tensorduct needs pkg-config and json-c 0.15 or newer. On Debian or Ubuntu:\n"
                      "  sudo apt-get install pkg-config libjson-c-dev liburing-dev libisal-dev")
endif()
set(DUCT_MODULES json-c)

# Adds the modules if all are found, and otherwise adds `name` to DUCT_LACKING.
macro(optional_library name is_wanted without)
  if(${is_wanted})
    pkg_check_modules(FOUND_${name} QUIET ${ARGN})
  endif()
  if(${is_wanted} AND FOUND_${name}_FOUND)
    string(REGEX REPLACE ">=[0-9.]+" "" modules "${ARGN}")
    list(APPEND DUCT_MODULES ${modules})
  else()
    list(APPEND DUCT_LACKING ${name})
    message(STATUS "No ${without}")
  endif()
endmacro()

optional_library(uring DUCT_URING
  "liburing 2.3 (package liburing-dev): route `uncached` will read by threads" liburing>=2.3)
optional_library(isal DUCT_ISAL
  "ISA-L (package libisal-dev): torch.save and Zarr cannot be written, nor gzip or CRCs read"
  libisal>=2.28)
optional_library(curl DUCT_CURL
  "libcurl, libcrypto or expat (packages libcurl4-openssl-dev, libssl-dev, libexpat1-dev) for URLs"
  libcurl>=7.68 libcrypto expat)
optional_library(blosc DUCT_CODECS "c-blosc (package libblosc-dev) for Zarr" blosc>=1.20)
optional_library(zstd DUCT_CODECS "zstd 1.4.8 (package libzstd-dev) for Zarr" libzstd>=1.4.8)
optional_library(lz4 DUCT_CODECS "lz4 (package liblz4-dev) for Zarr" liblz4)
optional_library(lzma DUCT_CODECS "liblzma (package liblzma-dev) for Zarr" liblzma)

# bzip2 comes without a pkg-config file on Debian.
find_package(BZip2 QUIET)
if(DUCT_CODECS AND BZIP2_FOUND)
  set(DUCT_BZIP2_LIBRARY ${BZIP2_LIBRARIES})
  set(DUCT_BZIP2_FLAG -lbz2)
else()
  list(APPEND DUCT_LACKING bzip2)
  message(STATUS "No bzip2 (package libbz2-dev) for Zarr")
endif()
pkg_check_modules(DUCT_DEPENDENCIES REQUIRED IMPORTED_TARGET ${DUCT_MODULES})
