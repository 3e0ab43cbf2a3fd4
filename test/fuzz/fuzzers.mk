# The fuzzers need clang, so they are built apart from the Automake tree. scripts/fuzz runs this with TOP set.
CXX = clang++
SANITIZE = address,undefined
CXXFLAGS = -std=c++20 -O1 -gline-tables-only -fno-sanitize-recover=all -Wall -Wextra \
  -Wno-missing-field-initializers -MMD -MP -I$(TOP) -I$(TOP)/src -I$(TOP)/include
VPATH = $(TOP)

objects = $(patsubst $(TOP)/%.cc,%.o,$(wildcard $(1:%=$(TOP)/%.cc)))
core = $(filter-out %/control_thread.o,$(call objects,src/core/*))

fuzzers: packets handshakes ring
.PHONY: fuzzers

packets: $(core) $(call objects,test/fuzz/packets src/engine/* src/engine/*/* \
  src/base/address src/observe/log src/base/containers/slab_heap src/observe/stats* src/observe/trace \
  src/base/job_place src/observe/run_report src/base/os/cuda_api src/base/os/fork src/memory/gpu/*)
handshakes: $(call objects,test/fuzz/handshakes src/link/verbs/connect/handshake src/link/local/handshake \
  src/link/verbs/session/report src/link/local/shared_memory src/base/address src/observe/log src/base/os/system)
handshakes: LDLIBS = $(shell pkg-config --libs libfabric)
ring: test/fuzz/ring.o

packets handshakes ring:
	$(CXX) -fsanitize=fuzzer,$(SANITIZE) -o $@ $^ $(LDLIBS)

%.o: %.cc
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -fsanitize=fuzzer-no-link,$(SANITIZE) -c -o $@ $<

-include $(shell find . -name '*.d')
