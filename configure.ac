AC_PREREQ([2.69])
AC_INIT([pinion], [0.1.0])
AC_CONFIG_AUX_DIR([aux])
AC_CONFIG_MACRO_DIR([m4])
AC_CONFIG_SRCDIR([src/base/log.h])
AM_INIT_AUTOMAKE([foreign subdir-objects tar-pax -Wall])
AM_SILENT_RULES([yes])

AC_PROG_CC
AC_PROG_CXX
AM_PROG_AR
LT_INIT([disable-static pic-only])

PKG_CHECK_MODULES([FABRIC], [libfabric >= 1.17])
PKG_CHECK_MODULES([VERBS], [libibverbs librdmacm])
PKG_CHECK_MODULES([GTEST], [gtest_main gmock], [have_gtest=yes], [have_gtest=no])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes], [have_cmocka=no])
PKG_CHECK_MODULES([URING], [liburing], [have_uring=yes], [have_uring=no])
PKG_CHECK_MODULES([UCS], [ucx-ucs], [have_ucs=yes], [have_ucs=no])
AM_CONDITIONAL([HAVE_UCS], [test "$have_ucs" = yes])

AC_ARG_ENABLE([werror], [AS_HELP_STRING([--enable-werror], [treat compiler warnings as errors])])
WARNINGS="-Wall -Wextra -Wshadow -Wno-missing-field-initializers"
AS_IF([test "$enable_werror" = yes], [WARNINGS="$WARNINGS -Werror"])
AC_SUBST([WARNINGS])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
