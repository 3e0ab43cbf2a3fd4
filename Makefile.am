ACLOCAL_AMFLAGS = -I m4

AM_CPPFLAGS = -I$(srcdir) -I$(srcdir)/src -I$(srcdir)/include $(FABRIC_CFLAGS) $(VERBS_CFLAGS) $(ASSERT_FLAGS)
AM_CXXFLAGS = -std=c++20 -pthread -fvisibility=hidden $(WARNINGS)
AM_CFLAGS = -std=gnu11 $(WARNINGS)

bin_PROGRAMS =
noinst_PROGRAMS =
check_PROGRAMS =
EXTRA_PROGRAMS =
noinst_LTLIBRARIES =
check_LTLIBRARIES =
TESTS =
EXTRA_DIST =
CLEANFILES =

pkgconfig_DATA = pinion.pc

# Every GoogleTest and CMocka case is one line of the same report.
LOG_DRIVER = $(srcdir)/test/log-driver
AM_TESTS_ENVIRONMENT = export FI_PROVIDER_PATH='$(abs_builddir)/.libs';

.PHONY: test-programs list-tests
test-programs: require-test-libraries $(check_PROGRAMS) $(check_LTLIBRARIES)
list-tests:
	@echo $(TESTS)

# For the minute after a small change: the unit tests of the base, the core and the engine, and the main paths of the API.
quick_programs = $(foreach part,base core engine,test/unit/$(part)/$(part)_test$(EXEEXT))
quick_api_tests = Messages.*:Matching.*:Completions.*:Rma.*:Atomics.*:Getinfo.*:Objects.*
.PHONY: check-quick
check-quick: require-test-libraries libpinion-fi.la $(quick_programs) test/api/api_test$(EXEEXT)
	@$(AM_TESTS_ENVIRONMENT) export GTEST_BRIEF=1; \
	for program in $(quick_programs) 'test/api/api_test --gtest_filter=$(quick_api_tests)'; do \
	  echo "$${program%% *}"; timeout 300 $$program || exit; \
	done

# The next two rules name their targets through variables, so that Automake passes them on untouched.
test_objects = $(foreach folder,unit api tools gpu,test/$(folder)/%.o test/$(folder)/%.lo)
$(test_objects): CXXFLAGS = $(TEST_CXXFLAGS)

before_checks = check-am
$(before_checks): require-test-libraries
.PHONY: require-test-libraries
require-test-libraries:
	@test -z '$(MISSING_FOR_TESTS)' || \
	  { echo 'To build the tests, install $(MISSING_FOR_TESTS) and run configure again.' >&2; exit 1; }

EXTRA_DIST += LICENSE README.md CHANGELOG.md CONTRIBUTING.md docs scripts debian packaging
EXTRA_DIST += test/as-tap test/isolate test/log-driver .clang-format .clang-tidy .shellcheckrc

include src/base/Makefile.include
include src/observe/Makefile.include
include src/config/Makefile.include
include src/network/Makefile.include
include src/memory/Makefile.include
include src/core/Makefile.include
include src/device/Makefile.include
include src/link/Makefile.include
include src/link/verbs/Makefile.include
include src/engine/Makefile.include
include prov/Makefile.include
include src/tools/Makefile.include
include test/unit/base/Makefile.include
include test/unit/memory/Makefile.include
include test/unit/link/Makefile.include
include test/unit/device/Makefile.include
include test/unit/engine/Makefile.include
include test/unit/core/Makefile.include
include test/tools/Makefile.include
include test/api/Makefile.include
include test/gpu/Makefile.include
include test/sim/Makefile.include
include test/model/Makefile.include
include test/fuzz/Makefile.include
include test/cmocka/Makefile.include
include test/vm/Makefile.include
include test/links/Makefile.include
include test/mpi/Makefile.include
include test/applications/Makefile.include
include test/instructions/Makefile.include
include test/package/Makefile.include
include test/portability/Makefile.include
include test/bench/Makefile.include
include fabtests-config/Makefile.include
include man/Makefile.include
