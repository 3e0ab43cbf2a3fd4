# rpmbuild -tb pinion-VERSION.tar.gz
#
#   --with check             runs the tests
#   --define 'headers DIR'   takes fmt, CLI11 and nlohmann/json from DIR, where the system's are too old
%bcond_with check

# The plugin and what `pinion run` preloads are loaded by name, so they are no libraries to other packages.
%global __provides_exclude_from ^%{_libdir}/(libfabric|pinion)/
%global _configure ../configure

Name:           pinion
Version:        0.1.0
Release:        1%{?dist}
Summary:        A libfabric provider for RDMA adapters and shared memory
License:        BSD-2-Clause
Source0:        %{name}-%{version}.tar.gz

%if 0%{?rhel} == 8
BuildRequires:  gcc-toolset-13-annobin-plugin-gcc
BuildRequires:  gcc-toolset-13-gcc-c++
%global use_compiler . /opt/rh/gcc-toolset-13/enable
%else
BuildRequires:  gcc-c++ >= 11
%endif
BuildRequires:  boost-devel >= 1.66
BuildRequires:  make
BuildRequires:  pkgconfig(libfabric) >= 1.17
BuildRequires:  rdma-core-devel >= 35
%if %{undefined headers}
BuildRequires:  cli11-devel >= 2.1
BuildRequires:  fmt-devel >= 8
BuildRequires:  json-devel >= 3.9
%endif
%if %{with check}
BuildRequires:  pkgconfig(cmocka)
BuildRequires:  pkgconfig(gmock)
BuildRequires:  pkgconfig(gtest_main)
BuildRequires:  pkgconfig(liburing)
%endif
Requires:       libfabric%{?_isa} >= 1.17

%description
Pinion carries messages, RMA and atomics over InfiniBand, RoCE and shared
memory, behind a registration cache with a budget for pinned memory. Programs
that use libfabric, such as Open MPI and MPICH, choose it with
FI_PROVIDER=pinion.

This package holds the provider, its extension header and the pinion command,
which checks a node and shows a running job.

%prep
%setup -q

%build
%{?use_compiler}
mkdir build
cd build
%configure %{?headers:CPPFLAGS="-isystem %{headers}"}
%make_build

%install
%{?use_compiler}
%make_install -C build
rm %{buildroot}%{_libdir}/libfabric/*.la %{buildroot}%{_libdir}/pinion/*.la

%if %{with check}
%check
%{?use_compiler}
%make_build -C build check
%endif

%files
%license LICENSE
%doc README.md CHANGELOG.md docs
%{_bindir}/pinion
%dir %{_libdir}/libfabric
%{_libdir}/libfabric/libpinion-fi.so
%dir %{_libdir}/pinion
%{_libdir}/pinion/libpinion-mrecv.so
%{_libdir}/pkgconfig/pinion.pc
%{_includedir}/rdma/fi_ext_pinion.h
%{_mandir}/man1/pinion.1*
%{_mandir}/man7/fi_pinion.7*
