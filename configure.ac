AC_PREREQ([2.69])
AC_INIT([pinion], [0.1.0])
AC_CONFIG_AUX_DIR([aux])
AC_CONFIG_MACRO_DIR([m4])
AC_CONFIG_SRCDIR([src/observe/log.h])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-pax -Wall -Wno-portability])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
LT_INIT([disable-static pic-only])

PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR
dnl These are apart from the C library before glibc 2.34, and libtool drops -pthread when it links a plugin.
AC_SEARCH_LIBS([dlopen], [dl])
AC_SEARCH_LIBS([pthread_create], [pthread])
PKG_CHECK_MODULES([FABRIC], [libfabric >= 1.17], [],
  [AC_MSG_ERROR([libfabric 1.17 or later is needed (Debian: libfabric-dev; RHEL: libfabric-devel)])])
PKG_CHECK_MODULES([VERBS], [libibverbs >= 1.13 librdmacm], [],
  [AC_MSG_ERROR([rdma-core 35 or later is needed (Debian: libibverbs-dev librdmacm-dev; RHEL: rdma-core-devel)])])

dnl PINION_REQUIRE_HEADERS(WHAT, HEADER, CONDITION, DEBIAN_PACKAGE, RPM_PACKAGE)
dnl Only preprocesses, since compiling these takes seconds.
AC_DEFUN([PINION_REQUIRE_HEADERS], [
  AC_MSG_CHECKING([for $1])
  AC_PREPROC_IFELSE([AC_LANG_SOURCE([[
#include <$2>
#if !($3)
#error too old
#endif
  ]])], [AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no])
    AC_MSG_ERROR([the headers of $1 are needed (Debian: $4; RHEL: $5).
If they are elsewhere, add CPPFLAGS="-isystem DIRECTORY".])])])

AC_LANG_PUSH([C++])
AC_MSG_CHECKING([whether $CXX supports C++20])
user_cxxflags=$CXXFLAGS
CXXFLAGS="-std=c++20 $CXXFLAGS"
AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
#include <span>
enum class Link { local };
void use(auto) { using enum Link; }
  ]])], [AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no])
    AC_MSG_ERROR([a C++20 compiler is needed: g++ 11, clang++ 13 or later (RHEL 8: gcc-toolset-13)])])
CXXFLAGS=$user_cxxflags
PINION_REQUIRE_HEADERS([fmt 8 or later], [fmt/core.h], [FMT_VERSION >= 80000], [libfmt-dev], [fmt-devel])
PINION_REQUIRE_HEADERS([Boost 1.66 or later], [boost/version.hpp], [BOOST_VERSION >= 106600],
  [libboost-dev], [boost-devel])
PINION_REQUIRE_HEADERS([CLI11 2.1 or later], [CLI/Version.hpp],
  [CLI11_VERSION_MAJOR * 100 + CLI11_VERSION_MINOR >= 201], [libcli11-dev], [cli11-devel])
PINION_REQUIRE_HEADERS([nlohmann/json 3.9 or later], [nlohmann/json.hpp],
  [NLOHMANN_JSON_VERSION_MAJOR * 100 + NLOHMANN_JSON_VERSION_MINOR >= 309], [nlohmann-json3-dev], [json-devel])

dnl src/observe/log.cc says why.
AC_PREPROC_IFELSE([AC_LANG_SOURCE([[
#include <fmt/core.h>
#if FMT_VERSION != 90100
#error
#endif
  ]])], [], [AC_DEFINE([FMT_HEADER_ONLY])])
AC_LANG_POP([C++])

dnl The provider builds without these; `make check` then fails and names them.
PKG_CHECK_MODULES([GTEST], [gtest_main gmock], [], [AS_VAR_APPEND([MISSING_FOR_TESTS], [" libgmock-dev"])])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [], [AS_VAR_APPEND([MISSING_FOR_TESTS], [" libcmocka-dev"])])
PKG_CHECK_MODULES([URING], [liburing], [], [AS_VAR_APPEND([MISSING_FOR_TESTS], [" liburing-dev"])])
AC_SUBST([MISSING_FOR_TESTS])

dnl Not with sanitizers, nor where the static libraries are packaged apart.
AC_MSG_CHECKING([whether a test can be linked statically])
user_libs=$LIBS
LIBS="-static $URING_LIBS $GTEST_LIBS $FABRIC_LIBS"
links_statically=no
AS_CASE([$CXXFLAGS], [*-fsanitize*], [], [AC_LINK_IFELSE([AC_LANG_PROGRAM()], [links_statically=yes])])
LIBS=$user_libs
AC_MSG_RESULT([$links_statically])
AM_CONDITIONAL([CAN_LINK_STATICALLY], [test "$links_statically" = yes])

PKG_CHECK_MODULES([UCS], [ucx-ucs], [have_ucs=yes], [have_ucs=no])
AM_CONDITIONAL([HAVE_UCS], [test "$have_ucs" = yes])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
WARNINGS="-Wall -Wextra -Wshadow -Wno-missing-field-initializers"
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

dnl A failed assertion would abort the host program, so only the sanitizers' builds have Boost's.
dnl libfabric passes over a plugin with an undefined symbol in silence, so the link must fail instead. A
dnl sanitizer's own symbols come from the program.
AS_CASE([$CXXFLAGS], [*-fsanitize*], [], [
  AC_SUBST([ASSERT_FLAGS], [-DBOOST_DISABLE_ASSERTS])
  AC_SUBST([NO_UNDEFINED_SYMBOLS], [-Wl,-z,defs])])

AC_ARG_VAR([TEST_CXXFLAGS], [C++ compiler flags for the tests, in place of CXXFLAGS])
: "${TEST_CXXFLAGS=$CXXFLAGS}"

dnl libtool names the C++ runtime itself when it links a plugin, and so defeats -static-libstdc++.
AC_ARG_ENABLE([static-libstdcxx],
  [AS_HELP_STRING([--enable-static-libstdcxx], [link libstdc++ statically, for hosts with an older one])])
AS_IF([test "$enable_static_libstdcxx" = yes], [
  postdeps_CXX=$(echo "$postdeps_CXX" | sed 's/-lstdc++/-l:libstdc++.a/')
  LDFLAGS="$LDFLAGS -Wc,-static-libstdc++"])

AC_CONFIG_FILES([Makefile pinion.pc])
AC_OUTPUT

dnl Not a warning: most who build Pinion never run its tests.
AS_IF([test -n "$MISSING_FOR_TESTS"], [AC_MSG_NOTICE([make check would also need:$MISSING_FOR_TESTS])])
