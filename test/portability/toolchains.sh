# shellcheck shell=bash disable=SC2034,SC2154
# The toolchains of `scripts/build old-glibc` and `scripts/build aarch64`. Each function sets CC, CXX and
# `flags`, and puts further arguments for configure in `toolchain`.

# The C library and kernel headers of RHEL 8, and the compiler of Ubuntu 24.04 with the hardening that it has
# there by default. The programs run on that C library too.
use_old_glibc() {
  local prefix=$conda_old_glibc target=x86_64-conda-linux-gnu
  local libc=$prefix/$target/sysroot/lib64
  [ -d "$libc" ] || die "run scripts/setup portability, with micromamba on the PATH"
  CC=$prefix/bin/$target-gcc CXX=$prefix/bin/$target-g++
  flags="-O2 -D_FORTIFY_SOURCE=2 -fstack-protector-strong -fcf-protection"
  toolchain=("PKG_CONFIG_LIBDIR=$prefix/lib/pkgconfig" "CPPFLAGS=-isystem $prefix/include"
    "LDFLAGS=-Wl,--dynamic-linker=$libc/ld-linux-x86-64.so.2,--disable-new-dtags,-rpath,$libc:$prefix/lib")
}

# Debian's cross compiler finds the libraries' headers in /usr/include. It adds the landing pads and signed
# return addresses that newer distributions have by default.
use_aarch64() {
  local libraries=$arm64_root/usr/lib/aarch64-linux-gnu
  [ -d "$libraries" ] || die "run scripts/setup portability"
  CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++
  flags="-Og -mbranch-protection=standard"
  toolchain=(--host=aarch64-linux-gnu PKG_CONFIG=pkg-config "PKG_CONFIG_LIBDIR=$libraries/pkgconfig"
    "LDFLAGS=-L$libraries -Wl,-rpath-link,$libraries:$arm64_root/lib/aarch64-linux-gnu")
}
