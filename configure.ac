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
PKG_CHECK_MODULES([FABRIC], [libfabric >= 1.17], [],
  [AC_MSG_ERROR([libfabric 1.17 or later is needed (Debian: libfabric-dev)])])
PKG_CHECK_MODULES([VERBS], [libibverbs >= 1.13 librdmacm], [],
  [AC_MSG_ERROR([rdma-core 35 or later is needed (Debian: libibverbs-dev librdmacm-dev)])])

dnl PINION_REQUIRE_HEADER(HEADER, DEBIAN_PACKAGE)
dnl Only looks for the file, since compiling these takes seconds.
AC_DEFUN([PINION_REQUIRE_HEADER], [
  AC_MSG_CHECKING([for $1])
  AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
#if !__has_include(<$1>)
#error
#endif
  ]])], [AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no])
    AC_MSG_ERROR([$1 is needed (Debian: $2; scripts/setup installs everything)])])])

AC_LANG_PUSH([C++])
AC_MSG_CHECKING([whether $CXX supports C++20])
user_cxxflags=$CXXFLAGS
CXXFLAGS="-std=c++20 $CXXFLAGS"
AC_COMPILE_IFELSE([AC_LANG_SOURCE([[
#include <span>
enum class Link { local };
void use(auto) { using enum Link; }
  ]])], [AC_MSG_RESULT([yes])], [AC_MSG_RESULT([no])
    AC_MSG_ERROR([a C++20 compiler is needed: g++ 11, clang++ 13 or later])])
CXXFLAGS=$user_cxxflags
PINION_REQUIRE_HEADER([fmt/core.h], [libfmt-dev])
PINION_REQUIRE_HEADER([boost/intrusive/list.hpp], [libboost-dev])
PINION_REQUIRE_HEADER([CLI/CLI.hpp], [libcli11-dev])
PINION_REQUIRE_HEADER([nlohmann/json.hpp], [nlohmann-json3-dev])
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
AS_CASE([$CXXFLAGS], [*-fsanitize*], [], [AC_SUBST([ASSERT_FLAGS], [-DBOOST_DISABLE_ASSERTS])])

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

AS_IF([test -n "$MISSING_FOR_TESTS"], [AC_MSG_WARN([the tests cannot be built without:$MISSING_FOR_TESTS])])
