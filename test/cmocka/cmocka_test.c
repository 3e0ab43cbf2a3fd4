/* The provider and its extension header, from plain C, with libfabric's calls mocked by the linker. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
/* cmocka.h needs the headers above. */
#include <cmocka.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker chooses these names */
__typeof__(fi_getinfo) __real_fi_getinfo, __wrap_fi_getinfo;
__typeof__(fi_fabric) __real_fi_fabric, __wrap_fi_fabric;

/* Adds the capabilities that the test names to those that the client asks for. */
int __wrap_fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags,
                      const struct fi_info* hints, struct fi_info** info) {
  struct fi_info more = *hints;
  more.caps |= mock_type(uint64_t);
  return __real_fi_getinfo(version, node, service, flags, &more, info);
}

int __wrap_fi_fabric(struct fi_fabric_attr* attr, struct fid_fabric** fabric, void* context) {
  const char* provider = attr->prov_name;
  check_expected_ptr(provider);
  const int error = mock_type(int);
  return error != 0 ? -error : __real_fi_fabric(attr, fabric, context);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static int open_mocked(struct client* client, int fabric_error) {
  will_return(__wrap_fi_getinfo, 0);
  expect_string(__wrap_fi_fabric, provider, "pinion");
  will_return(__wrap_fi_fabric, fabric_error);
  return client_open(client);
}

static void count_receives(const struct fi_pinion_request* request, void* count) {
  if (strcmp(request->kind, "receive") == 0) ++*(int*)count;
}

static void a_message_to_self_shows_in_the_census_and_the_counters(void** state) {
  (void)state;
  struct client c;
  assert_int_equal(open_mocked(&c, 0), 0);
  char in[8] = "";
  int receives = 0;
  assert_int_equal(fi_trecv(c.ep, in, sizeof in, NULL, FI_ADDR_UNSPEC, 7, 0, in), 0);
  assert_int_equal(c.ops->census(c.ep, count_receives, &receives), 1);
  assert_int_equal(receives, 1);

  struct fi_cq_tagged_entry entry;
  ssize_t rc = 0;
  while ((rc = fi_tinject(c.ep, "pinion", 7, c.self, 7)) == -FI_EAGAIN) fi_cq_read(c.cq, NULL, 0);
  assert_int_equal(rc, 0);
  while ((rc = fi_cq_read(c.cq, &entry, 1)) == -FI_EAGAIN) continue;
  assert_int_equal(rc, 1);
  assert_string_equal(in, "pinion");

  struct fi_pinion_link_stats link;
  assert_int_equal(c.ops->link_stats(c.ep, FI_PINION_LINK_SELF, &link, sizeof link), 0);
  assert_int_equal(link.messages, 1);
  assert_int_equal(c.ops->census(c.ep, NULL, NULL), 0);
  assert_int_equal(client_close(&c), 0);
}

static void a_caller_with_an_older_structure_gets_only_its_part(void** state) {
  (void)state;
  struct client c;
  assert_int_equal(open_mocked(&c, 0), 0);
  assert_true(c.ops->size >= sizeof *c.ops);
  struct fi_pinion_cache_stats stats = {.hits = UINT64_MAX, .misses = UINT64_MAX};
  assert_int_equal(c.ops->cache_stats(c.domain, &stats, offsetof(struct fi_pinion_cache_stats, misses)), 0);
  assert_int_equal(stats.hits, 0);
  assert_int_equal(stats.misses, UINT64_MAX);
  assert_int_equal(client_close(&c), 0);
}

static void a_capability_that_is_not_offered_gives_no_data(void** state) {
  (void)state;
  struct client c;
  will_return(__wrap_fi_getinfo, FI_HMEM);
  assert_int_equal(client_open(&c), -FI_ENODATA);
}

static void the_provider_opens_after_an_attempt_that_failed(void** state) {
  (void)state;
  struct client c;
  assert_int_equal(open_mocked(&c, FI_ENOMEM), -FI_ENOMEM);
  assert_int_equal(open_mocked(&c, 0), 0);
  assert_int_equal(client_close(&c), 0);
}

int main(void) {
  alarm(60);
  setenv("FI_PROVIDER_PATH", PINION_PLUGIN_DIR, 0);
  setenv("FI_PROVIDER", "pinion", 1);
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_message_to_self_shows_in_the_census_and_the_counters),
      cmocka_unit_test(a_caller_with_an_older_structure_gets_only_its_part),
      cmocka_unit_test(a_capability_that_is_not_offered_gives_no_data),
      cmocka_unit_test(the_provider_opens_after_an_attempt_that_failed),
  };
  return cmocka_run_group_tests_name("pinion", tests, NULL, NULL);
}
