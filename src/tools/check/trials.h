// What the two sides of a test do. Both call the same functions in the same order, and each throws Failure.
#pragma once

#include "tools/check/pair_endpoint.h"

namespace pinion::check {

void try_messages(PairEndpoint& endpoint);
void try_rma(PairEndpoint& endpoint);
void try_atomics(PairEndpoint& endpoint);
// That a transfer never uses the pages that used to be at a buffer's address.
void try_replaced_pages(PairEndpoint& endpoint);
// That a region cannot be reached once it is closed. The adapter's refusal may end the connection.
void try_closed_key(PairEndpoint& endpoint, bool as_target);

void measure_speed(PairEndpoint& endpoint, Outcome& outcome);
void measure_curve(PairEndpoint& endpoint, Outcome& outcome);

}  // namespace pinion::check
