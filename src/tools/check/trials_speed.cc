// The measurements. Each takes about the same time on any link, since the sender decides when it has enough.
#include <algorithm>
#include <array>

#include "base/os/system.h"
#include "tools/check/trials.h"

namespace pinion::check {
namespace {

constexpr auto curve_sizes = std::to_array<size_t>({8, 64, 512, 4096, 32768, 262144, bandwidth_bytes});
constexpr uint64_t speed_span_ns = 40 * millisecond_ns;
constexpr uint64_t curve_span_ns = 8 * millisecond_ns;
constexpr uint32_t max_window = 64;

// Three samples, unless the link is so slow that warming up no longer matters.
bool has_enough(size_t samples, uint64_t elapsed_ns, uint64_t span_ns) {
  return elapsed_ns >= span_ns && (samples >= 3 || elapsed_ns >= 10 * span_ns);
}

// The median of half a round trip, or 0 on the second side. A message's first byte says whether more follow.
uint64_t latency_ns(PairEndpoint& endpoint, Bytes out, Bytes in, uint64_t span_ns) {
  if (!endpoint.is_first()) {
    do {
      endpoint.receive(in);
      endpoint.wait();
      endpoint.send(out);
    } while (in[0] != std::byte{0});
    endpoint.wait();
    return 0;
  }
  const auto round_trip = [&](bool last) {
    out[0] = last ? std::byte{0} : std::byte{1};
    endpoint.send(out);
    endpoint.receive(in);
    endpoint.wait();
  };
  round_trip(false);  // the other side may not be ready, nor the buffers registered
  std::vector<uint64_t> samples;
  const uint64_t start_ns = precise_now_ns();
  for (bool last = false; !last;) {
    const uint64_t before_ns = precise_now_ns();
    last = has_enough(samples.size(), before_ns - start_ns, span_ns);
    round_trip(last);
    samples.push_back((precise_now_ns() - before_ns) / 2);
  }
  const auto middle = samples.begin() + (std::ssize(samples) - 1) / 2;
  std::ranges::nth_element(samples, middle);
  return *middle;
}

// The sender announces each batch by its number of messages; the receiver answers before it and after it.
uint64_t send_batches(PairEndpoint& endpoint, Bytes data, Bytes control, uint64_t span_ns) {
  const Bytes announcement = control.first(1), answer = control.subspan(1, 1);
  double best = 0;
  uint32_t window = 1;
  const uint64_t start_ns = precise_now_ns();
  for (size_t batches = 0; !has_enough(batches, precise_now_ns() - start_ns, span_ns); ++batches) {
    announcement[0] = static_cast<std::byte>(window);
    endpoint.send(announcement);
    endpoint.receive(answer);
    endpoint.wait();
    const uint64_t before_ns = precise_now_ns();
    endpoint.receive(answer);
    for (uint32_t count = 0; count < window; ++count) endpoint.send(data);
    endpoint.wait();
    const uint64_t taken_ns = precise_now_ns() - before_ns;
    best = std::max(best, static_cast<double>(window * data.size()) * 1e9 / static_cast<double>(taken_ns));
    if (taken_ns < span_ns / 4) window = std::min(window * 4, max_window);
  }
  announcement[0] = std::byte{0};
  endpoint.send(announcement);
  endpoint.wait();
  return static_cast<uint64_t>(best);
}

void receive_batches(PairEndpoint& endpoint, Bytes data, Bytes control) {
  const Bytes announcement = control.first(1), answer = control.subspan(1, 1);
  while (true) {
    endpoint.receive(announcement);
    endpoint.wait();
    const auto window = static_cast<uint32_t>(announcement[0]);
    if (window == 0) return;
    for (uint32_t count = 0; count < window; ++count) endpoint.receive(data);
    endpoint.send(answer);
    endpoint.wait();
    endpoint.send(answer);
  }
}

// Of the best batch, or 0 on the side that receives.
uint64_t bytes_per_second(PairEndpoint& endpoint, bool sends, Bytes data, uint64_t span_ns) {
  const Bytes control = allocate_pages(2);
  if (sends) return send_batches(endpoint, data, control, span_ns);
  receive_batches(endpoint, data, control);
  return 0;
}

// Pages that were never written are all one page, which would flatter a copy.
Bytes touched_pages(size_t bytes) {
  const Bytes pages = allocate_pages(bytes);
  std::ranges::fill(pages, std::byte{1});
  return pages;
}

}  // namespace

void measure_speed(PairEndpoint& endpoint, Outcome& outcome) {
  const Bytes data = touched_pages(bandwidth_bytes);
  outcome.latency_ns =
      latency_ns(endpoint, data.first(latency_bytes), data.last(latency_bytes), speed_span_ns);
  for (const bool first : {true, false})
    outcome.bytes_per_second += bytes_per_second(endpoint, first == endpoint.is_first(), data, speed_span_ns);
}

void measure_curve(PairEndpoint& endpoint, Outcome& outcome) {
  const Bytes out = touched_pages(curve_sizes.back()), in = touched_pages(curve_sizes.back());
  for (const size_t size : curve_sizes) {
    const CurvePoint point{size, latency_ns(endpoint, out.first(size), in.first(size), curve_span_ns),
                           bytes_per_second(endpoint, endpoint.is_first(), out.first(size), curve_span_ns)};
    if (endpoint.is_first()) outcome.curve.push_back(point);
  }
}

}  // namespace pinion::check
