// Atomics of every type and operation, against the formulas of fi_atomic(3).
#include <algorithm>
#include <complex>
#include <numeric>

#include "api/transfers.h"

namespace pinion::test {
namespace {

enum class Call : uint8_t { base, fetch, compare };

template <class T>
constexpr bool is_complex = requires(T value) {
  value.imag();
};
template <class T>
constexpr bool is_integer = !is_complex<T> && !std::is_floating_point_v<T>;

template <class T>
T load(const uint8_t* bytes) {
  T value{};
  std::memcpy(static_cast<void*>(&value), bytes, sizeof value);
  return value;
}

// Whether the operation is defined for the type. If so, `target` becomes its result.
template <class T>
bool apply_ordered(fi_op op, T& target, T operand, T compare) {
  if constexpr (!is_complex<T>) {
    const std::map<fi_op, bool> swaps{{FI_MIN, operand < target},       {FI_MAX, operand > target},
                                      {FI_CSWAP_LE, compare <= target}, {FI_CSWAP_LT, compare < target},
                                      {FI_CSWAP_GE, compare >= target}, {FI_CSWAP_GT, compare > target}};
    if (swaps.contains(op) && swaps.at(op)) target = operand;
    return swaps.contains(op);
  }
  return false;
}

template <class T>
bool apply_bitwise(fi_op op, T& target, T operand, T compare) {
  if constexpr (is_integer<T>) {
    if (op == FI_BOR) target |= operand;
    if (op == FI_BAND) target &= operand;
    if (op == FI_BXOR) target ^= operand;
    if (op == FI_MSWAP) target = (operand & compare) | (target & ~compare);
    return op == FI_BOR || op == FI_BAND || op == FI_BXOR || op == FI_MSWAP;
  }
  return false;
}

template <class T>
bool apply(fi_op op, T& target, T operand, T compare) {
  using Wide = std::conditional_t<is_integer<T>, __uint128_t, T>;  // integers wrap
  const bool left = target != T{};
  const bool right = operand != T{};
  switch (op) {
    case FI_SUM:
      target = static_cast<T>(static_cast<Wide>(target) + static_cast<Wide>(operand));
      break;
    case FI_PROD:
      target = static_cast<T>(static_cast<Wide>(target) * static_cast<Wide>(operand));
      break;
    case FI_LOR:
      target = T(left || right);
      break;
    case FI_LAND:
      target = T(left && right);
      break;
    case FI_LXOR:
      target = T(left != right);
      break;
    case FI_ATOMIC_READ:
      break;
    case FI_ATOMIC_WRITE:
      target = operand;
      break;
    case FI_CSWAP:
      target = compare == target ? operand : target;
      break;
    case FI_CSWAP_NE:
      target = compare != target ? operand : target;
      break;
    default:
      return apply_ordered(op, target, operand, compare) || apply_bitwise(op, target, operand, compare);
  }
  return true;
}

// A type behind plain functions, so that the test itself is compiled once.
struct Datatype {
  fi_datatype name;
  size_t size;
  void (*sample)(size_t index, uint8_t* out);
  bool (*apply)(fi_op op, uint8_t* target, const uint8_t* operand, const uint8_t* compare);
  bool (*equal)(const uint8_t* left, const uint8_t* right);
};

constexpr size_t sample_count = 5;

template <class T>
T sample(size_t index) {
  constexpr std::array<int, sample_count> small{0, 1, -3, 6, 100};
  if constexpr (is_complex<T>) {
    return T(small.at(index), small.at(index * 2 % sample_count));
  } else if constexpr (is_integer<T>) {
    return static_cast<T>(static_cast<__uint128_t>(small.at(index))
                          << (index == 4 ? 8 * (sizeof(T) - 1) : 0));
  } else {
    return static_cast<T>(small.at(index)) / 4;
  }
}

template <class T>
Datatype datatype(fi_datatype name) {
  return {name, sizeof(T),
          [](size_t index, uint8_t* out) {
            const T value = sample<T>(index);
            std::memcpy(out, &value, sizeof value);
          },
          [](fi_op op, uint8_t* target, const uint8_t* operand, const uint8_t* compare) {
            T value = load<T>(target);
            const bool defined = apply(op, value, load<T>(operand), load<T>(compare));
            std::memcpy(target, &value, sizeof value);
            return defined;
          },
          [](const uint8_t* left, const uint8_t* right) { return load<T>(left) == load<T>(right); }};
}

std::vector<Datatype> datatypes() {
  return {datatype<int8_t>(FI_INT8),
          datatype<uint8_t>(FI_UINT8),
          datatype<int16_t>(FI_INT16),
          datatype<uint16_t>(FI_UINT16),
          datatype<int32_t>(FI_INT32),
          datatype<uint32_t>(FI_UINT32),
          datatype<int64_t>(FI_INT64),
          datatype<uint64_t>(FI_UINT64),
          datatype<__int128_t>(FI_INT128),
          datatype<__uint128_t>(FI_UINT128),
          datatype<float>(FI_FLOAT),
          datatype<double>(FI_DOUBLE),
          datatype<long double>(FI_LONG_DOUBLE),
          datatype<std::complex<float>>(FI_FLOAT_COMPLEX),
          datatype<std::complex<double>>(FI_DOUBLE_COMPLEX),
          datatype<std::complex<long double>>(FI_LONG_DOUBLE_COMPLEX)};
}

struct Atomic {
  Call call;
  fi_datatype type;
  fi_op op;
  size_t count;
  const void* operands;
  const void* compares;
  void* results;
};

ssize_t issue(Rank& r, Target at, const Atomic& a) {
  if (a.call == Call::base) {
    return fi_atomic(r.ep, a.operands, a.count, nullptr, r.other, at.address, at.key, a.type, a.op, &r);
  }
  if (a.call == Call::fetch) {
    return fi_fetch_atomic(r.ep, a.operands, a.count, nullptr, a.results, nullptr, r.other, at.address,
                           at.key, a.type, a.op, &r);
  }
  return fi_compare_atomic(r.ep, a.operands, a.count, nullptr, a.compares, nullptr, a.results, nullptr,
                           r.other, at.address, at.key, a.type, a.op, &r);
}

bool call_takes(Call call, fi_op op) {
  return (call == Call::compare) == (op >= FI_CSWAP) && (call != Call::base || op != FI_ATOMIC_READ);
}

void expect_queries_say(Rank& r, Call call, const Datatype& type, fi_op op, bool valid) {
  size_t count = 0;
  fi_atomic_attr attr{};
  const auto ask = call == Call::base    ? fi_atomicvalid
                   : call == Call::fetch ? fi_fetch_atomicvalid
                                         : fi_compare_atomicvalid;
  const uint64_t flags = call == Call::base ? 0 : call == Call::fetch ? FI_FETCH_ATOMIC : FI_COMPARE_ATOMIC;
  EXPECT_EQ(ask(r.ep, type.name, op, &count), valid ? 0 : -FI_EOPNOTSUPP);
  EXPECT_EQ(fi_query_atomic(r.domain, type.name, op, &attr, flags), valid ? 0 : -FI_EOPNOTSUPP);
  EXPECT_TRUE(!valid || (attr.size == type.size && attr.count == count && count >= 125));
}

// One array holds every triple of samples as target, operand and comparand.
void check_pair(Rank& r, Target at, Call call, const Datatype& type, fi_op op) {
  SCOPED_TRACE(testing::Message() << "call " << static_cast<int>(call) << ", type " << type.name << ", op "
                                  << op);
  const size_t count = sample_count * sample_count * (call == Call::compare ? sample_count : 1);
  std::vector<uint8_t> before(count * type.size);
  auto operands = before;
  auto compares = before;
  auto expected = before;
  bool valid = call_takes(call, op);
  for (size_t i = 0, offset = 0; i < count; ++i, offset += type.size) {
    type.sample(i % sample_count, &before[offset]);
    type.sample(i % sample_count, &expected[offset]);
    type.sample(i / sample_count % sample_count, &operands[offset]);
    type.sample(i / sample_count / sample_count, &compares[offset]);
    valid &= type.apply(op, &expected[offset], &operands[offset], &compares[offset]);
  }
  expect_queries_say(r, call, type, op, valid);
  const Bytes first(before);
  const Bytes out(operands);
  const Bytes against(compares);
  Bytes fetched(before.size());
  Bytes last(before.size());
  const Atomic atomic{call,           type.name,     op, count, op == FI_ATOMIC_READ ? nullptr : out.data(),
                      against.data(), fetched.data()};
  if (!valid) {
    EXPECT_EQ(issue(r, at, atomic), -FI_EOPNOTSUPP);
    return;
  }
  // The atomic orders keep these three in line.
  r.post([&] { return issue(r, at, {Call::base, FI_UINT8, FI_ATOMIC_WRITE, first.size(), first.data()}); });
  r.post([&] { return issue(r, at, atomic); });
  r.post([&] {
    return issue(r, at, {Call::fetch, FI_UINT8, FI_ATOMIC_READ, last.size(), {}, {}, last.data()});
  });
  r.complete_all(3);
  const auto results = fetched.on_host();
  const auto after = last.on_host();
  for (size_t offset = 0; offset < before.size(); offset += type.size) {
    ASSERT_TRUE(type.equal(&after[offset], &expected[offset])) << "element " << offset / type.size;
    ASSERT_TRUE(call == Call::base || type.equal(&results[offset], &before[offset])) << offset / type.size;
  }
}

void check_every_pair(Rank& r) {
  constexpr size_t alignment = 32;
  Bytes memory(4096 + alignment);
  const Region region(r.domain, &memory[-reinterpret_cast<uintptr_t>(memory.data()) % alignment], 4096);
  const Target target = r.exchange(region.target)[r.other];
  for (const Datatype& type : datatypes()) {
    for (int op = FI_MIN; r.rank == 0 && op <= FI_MSWAP; ++op) {
      for (const Call call : {Call::base, Call::fetch, Call::compare}) {
        check_pair(r, target, call, type, static_cast<fi_op>(op));
      }
    }
  }
  r.barrier();
}

TEST(Atomics, EveryPairAgreesWithTheManual) { run_ranks(check_every_pair); }

TEST(Atomics, EveryPairAgreesWithTheManualOnSelf) { run_ranks({.job = {.ranks = 1}}, check_every_pair); }

using Words = Array<uint32_t>;

std::array<fi_ioc, 3> split(Words& words, size_t first) {
  return {{{words.data(), first}, {&words[first], 1}, {&words[first + 1], words.size() - first - 1}}};
}

void check_vector_forms(Rank& r, Target at, size_t count) {
  SCOPED_TRACE(count);
  std::vector<uint32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 1);
  Words operands(numbers);
  Words compares(count);
  Words results(count);
  const auto out = split(operands, 1);
  const auto against = split(compares, count / 2);
  auto in = split(results, count - 2);
  const fi_rma_ioc remote{at.address, count, at.key};
  fi_msg_atomic message{out.data(), nullptr, 3, 1, &remote, 1, FI_UINT32, FI_ATOMIC_WRITE, &r, 0};
  const auto finish = [&](uint64_t direction, uint32_t multiple) {
    EXPECT_EQ(r.complete(&r).flags & (FI_ATOMIC | FI_READ | FI_WRITE), FI_ATOMIC | direction);
    const auto fetched = results.on_host();
    for (size_t i = 0; direction == FI_READ && i < count; ++i)
      ASSERT_EQ(fetched[i], multiple * numbers[i]) << i;
  };

  r.post([&] { return fi_atomicmsg(r.ep, &message, FI_COMPLETION); });
  finish(FI_WRITE, 0);
  r.post(
      [&] { return fi_atomicv(r.ep, out.data(), nullptr, 3, 1, at.address, at.key, FI_UINT32, FI_SUM, &r); });
  finish(FI_WRITE, 0);
  r.post([&] {
    return fi_fetch_atomicv(r.ep, out.data(), nullptr, 3, in.data(), nullptr, 3, 1, at.address, at.key,
                            FI_UINT32, FI_SUM, &r);
  });
  finish(FI_READ, 2);
  message.op = FI_SUM;
  r.post([&] { return fi_fetch_atomicmsg(r.ep, &message, in.data(), nullptr, 3, FI_COMPLETION); });
  finish(FI_READ, 3);
  r.post([&] {
    return fi_compare_atomicv(r.ep, out.data(), nullptr, 3, against.data(), nullptr, 3, in.data(), nullptr, 3,
                              1, at.address, at.key, FI_UINT32, FI_CSWAP, &r);
  });
  finish(FI_READ, 4);
  copy_bytes(compares.data(), results.data(), 4 * count);
  message.op = FI_CSWAP;
  for (const uint32_t multiple : {4, 1}) {
    r.post([&] {
      return fi_compare_atomicmsg(r.ep, &message, against.data(), nullptr, 3, in.data(), nullptr, 3,
                                  FI_COMPLETION);
    });
    finish(FI_READ, multiple);
  }
}

TEST(Atomics, InVectorFormsFromOnePacketToMany) {
  run_ranks([](Rank& r) {
    const Words memory(scaled(300'001, 40'001));
    const Region region(r.domain, memory.data(), 4 * memory.size());
    const Target target = r.exchange(region.target)[1];
    for (const size_t count : {size_t{4}, size_t{1000}, size_t{2049}, memory.size()}) {
      if (r.rank == 0) check_vector_forms(r, target, count);
    }
    r.barrier();
  });
}

TEST(Atomics, KeepTheirOrderAcrossInjectsAndLongArrays) {
  run_ranks([](Rank& r) {
    Words memory(20'000);
    const Region region(r.domain, memory.data(), 4 * memory.size());
    const Target last = r.exchange(region.target)[r.other] + 4 * (memory.size() - 1);
    const Target whole = last + -4 * (memory.size() - 1);
    const Words threes(memory.size(), 3);
    Words seen(scaled(200, 12));
    for (uint32_t& fetched : seen) {
      Value<uint32_t> one(1);
      r.post([&] {
        return fi_inject_atomic(r.ep, one.data(), 1, r.other, last.address, last.key, FI_UINT32, FI_SUM);
      });
      one.set(0);
      r.post([&] { return issue(r, whole, {Call::base, FI_UINT32, FI_PROD, threes.size(), threes.data()}); });
      r.post([&] { return issue(r, last, {Call::fetch, FI_UINT32, FI_ATOMIC_READ, 1, {}, {}, &fetched}); });
    }
    r.complete_all(2 * seen.size());
    uint32_t expected = 0;
    for (const uint32_t fetched : seen.on_host()) ASSERT_EQ(fetched, expected = (expected + 1) * 3);
    r.barrier();
  });
}

TEST(Atomics, BadArgumentsAreRefusedAndChangeNothing) {
  run_ranks([](Rank& r) {
    Words memory(16);
    Words ones(16, 1);
    const Region region(r.domain, memory.data(), 4 * memory.size());
    const Target at = r.exchange(region.target)[r.other];
    size_t most = 0;
    must(fi_atomicvalid(r.ep, FI_UINT32, FI_SUM, &most));
    EXPECT_EQ(issue(r, at, {Call::base, FI_UINT32, FI_SUM, most + 1, ones.data()}), -FI_EMSGSIZE);
    EXPECT_EQ(issue(r, at, {Call::base, FI_UINT32, FI_SUM, SIZE_MAX / 4 + 2, ones.data()}), -FI_EMSGSIZE);
    EXPECT_EQ(issue(r, at, {Call::base, static_cast<fi_datatype>(31), FI_SUM, 1, ones.data()}),
              -FI_EOPNOTSUPP);
    EXPECT_EQ(issue(r, at, {Call::base, FI_UINT32, static_cast<fi_op>(31), 1, ones.data()}), -FI_EOPNOTSUPP);
    EXPECT_EQ(issue(r, at, {Call::base, FI_UINT32, FI_SUM, 1, nullptr}), -FI_EINVAL);
    EXPECT_EQ(issue(r, at, {Call::fetch, FI_UINT32, FI_SUM, 1, ones.data(), nullptr, nullptr}), -FI_EINVAL);
    EXPECT_EQ(issue(r, at, {Call::compare, FI_UINT32, FI_CSWAP, 1, ones.data(), nullptr, &most}), -FI_EINVAL);
    expect_messages_flow(r, r.other);
    EXPECT_EQ(memory.on_host(), std::vector<uint32_t>(16));
  });
}

}  // namespace
}  // namespace pinion::test
