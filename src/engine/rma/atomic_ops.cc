#include "engine/rma/atomic_ops.h"

#include <atomic>
#include <bit>
#include <boost/integer.hpp>
#include <boost/mp11/algorithm.hpp>
#include <complex>
#include <cstring>
#include <optional>
#include <thread>
#include <tuple>
#include <type_traits>

namespace pinion {
namespace {

__extension__ using Int128 = __int128;
__extension__ using Uint128 = unsigned __int128;

template <class T>
constexpr bool is_integer = std::is_integral_v<T> || std::is_same_v<T, Int128> || std::is_same_v<T, Uint128>;
template <class T>
constexpr bool is_ordered = is_integer<T> || std::is_floating_point_v<T>;

// In the order of fi_datatype, which is part of libfabric's ABI.
using Datatypes = std::tuple<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t, float,
                             double, std::complex<float>, std::complex<double>, long double,
                             std::complex<long double>, Int128, Uint128>;
constexpr size_t datatype_count = std::tuple_size_v<Datatypes>;
static_assert(FI_UINT128 + 1 == datatype_count);

// Calls visit(T{}) with the C++ type of `datatype`; returns `unknown` if there is none.
template <class Result, class Visit>
Result with_type(fi_datatype datatype, Result unknown, Visit visit) noexcept {
  if (static_cast<size_t>(datatype) >= datatype_count) return unknown;
  return boost::mp11::mp_with_index<datatype_count>(
      datatype, [&](auto index) { return visit(std::tuple_element_t<index, Datatypes>{}); });
}

template <class T>
bool supports(fi_op op) noexcept {
  switch (op) {
    case FI_MIN:
    case FI_MAX:
    case FI_CSWAP_LE:
    case FI_CSWAP_LT:
    case FI_CSWAP_GE:
    case FI_CSWAP_GT:
      return is_ordered<T>;
    case FI_BOR:
    case FI_BAND:
    case FI_BXOR:
    case FI_MSWAP:
      return is_integer<T>;
    default:
      return true;
  }
}

// Integers wrap round, as signed arithmetic in C++ need not.
template <class T>
auto for_arithmetic(T value) noexcept {
  if constexpr (is_integer<T>) {
    return static_cast<std::conditional_t<(sizeof(T) > sizeof(uint64_t)), Uint128, uint64_t>>(value);
  } else {
    return value;
  }
}

// The target's new value. Empty where it stays as it is, so that its bits are left alone.
template <class T>
std::optional<T> combine(fi_op op, T target, T operand, T compare) noexcept {
  const auto truth = [](bool value) { return value ? T(1) : T(0); };
  const auto operand_if = [&](bool swaps) { return swaps ? std::optional(operand) : std::nullopt; };
  const T zero{};
  if (op == FI_ATOMIC_WRITE) return operand;
  if (op == FI_CSWAP) return operand_if(compare == target);
  if (op == FI_CSWAP_NE) return operand_if(compare != target);
  if (op == FI_SUM) return static_cast<T>(for_arithmetic(target) + for_arithmetic(operand));
  if (op == FI_PROD) return static_cast<T>(for_arithmetic(target) * for_arithmetic(operand));
  if (op == FI_LOR) return truth(target != zero || operand != zero);
  if (op == FI_LAND) return truth(target != zero && operand != zero);
  if (op == FI_LXOR) return truth((target != zero) != (operand != zero));
  if constexpr (is_ordered<T>) {
    if (op == FI_MIN) return operand_if(operand < target);
    if (op == FI_MAX) return operand_if(operand > target);
    if (op == FI_CSWAP_LE) return operand_if(compare <= target);
    if (op == FI_CSWAP_LT) return operand_if(compare < target);
    if (op == FI_CSWAP_GE) return operand_if(compare >= target);
    if (op == FI_CSWAP_GT) return operand_if(compare > target);
  }
  if constexpr (is_integer<T>) {
    if (op == FI_BOR) return target | operand;
    if (op == FI_BAND) return target & operand;
    if (op == FI_BXOR) return target ^ operand;
    if (op == FI_MSWAP) return (operand & compare) | (target & ~compare);
  }
  return std::nullopt;
}

template <class T>
T load(const std::byte* array, size_t index) noexcept {
  T value{};
  if (array != nullptr) std::memcpy(static_cast<void*>(&value), array + index * sizeof(T), sizeof(T));
  return value;
}

// Guards elements that are too wide or too badly aligned for one instruction, among this process's threads.
// A fault may end its holder's work at any point, so it has no destructor, and knows who holds it.
class WideElementLock {
 public:
  static void lock() noexcept {
    for (pthread_t none{}; !holder_.compare_exchange_weak(none, pthread_self(), std::memory_order_acquire);
         none = {})
      std::this_thread::yield();
  }
  static void unlock_if_held() noexcept {
    if (pthread_equal(holder_.load(std::memory_order_relaxed), pthread_self()) != 0)
      holder_.store({}, std::memory_order_release);
  }

 private:
  static inline std::atomic<pthread_t> holder_{};
};

// Copies the element's old bits to `result`, unless that is null.
template <class T>
void update(fi_op op, std::byte* element, T operand, T compare, std::byte* result) noexcept {
  std::optional<T> updated;
  if constexpr (sizeof(T) <= sizeof(uint64_t)) {
    using Bits = typename boost::uint_t<8 * sizeof(T)>::exact;
    if (reinterpret_cast<uintptr_t>(element) % sizeof(T) == 0) {
      const std::atomic_ref<Bits> word(*reinterpret_cast<Bits*>(element));
      Bits old = word.load();
      do {
        updated = combine(op, std::bit_cast<T>(old), operand, compare);
      } while (updated && !word.compare_exchange_weak(old, std::bit_cast<Bits>(*updated)));
      if (result != nullptr) std::memcpy(result, &old, sizeof old);
      return;
    }
  }
  WideElementLock::lock();
  if (result != nullptr) std::memcpy(result, element, sizeof(T));
  updated = combine(op, load<T>(element, 0), operand, compare);
  if (updated) std::memcpy(element, &*updated, sizeof(T));
  WideElementLock::unlock_if_held();
}

}  // namespace

size_t atomic_element_bytes(fi_datatype datatype) noexcept {
  return with_type(datatype, size_t{0}, [](auto value) { return sizeof value; });
}

bool atomic_supported(fi_datatype datatype, fi_op op, AtomicForm form) noexcept {
  if (static_cast<unsigned>(op) > FI_MSWAP || is_comparison(op) != (form == AtomicForm::compare))
    return false;
  if (op == FI_ATOMIC_READ && form != AtomicForm::fetch) return false;
  return with_type(datatype, false, [op](auto value) { return supports<decltype(value)>(op); });
}

void end_interrupted_atomic() noexcept { WideElementLock::unlock_if_held(); }

void apply_atomic(fi_datatype datatype, fi_op op, size_t count, std::byte* target, const std::byte* operands,
                  const std::byte* compares, std::byte* results) noexcept {
  if (op == FI_ATOMIC_READ) operands = nullptr;
  with_type(datatype, false, [&](auto value) {
    using T = decltype(value);
    for (size_t index = 0; index < count; ++index) {
      update(op, target + index * sizeof(T), load<T>(operands, index), load<T>(compares, index),
             results != nullptr ? results + index * sizeof(T) : nullptr);
    }
    return true;
  });
}

}  // namespace pinion
