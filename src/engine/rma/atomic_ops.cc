#include "engine/rma/atomic_ops.h"

#include <atomic>
#include <bit>
#include <complex>
#include <cstring>
#include <thread>
#include <type_traits>

namespace pinion {
namespace {

__extension__ using Int128 = __int128;
__extension__ using Uint128 = unsigned __int128;

template <class T>
constexpr bool is_integer = std::is_integral_v<T> || std::is_same_v<T, Int128> || std::is_same_v<T, Uint128>;
template <class T>
constexpr bool is_ordered = is_integer<T> || std::is_floating_point_v<T>;

// Calls visit(T{}) with the C++ type of `datatype`; returns `unknown` if there is none.
template <class Result, class Visit>
Result with_type(fi_datatype datatype, Result unknown, Visit visit) noexcept {
  switch (static_cast<int>(datatype)) {
    case FI_INT8:
      return visit(int8_t{});
    case FI_UINT8:
      return visit(uint8_t{});
    case FI_INT16:
      return visit(int16_t{});
    case FI_UINT16:
      return visit(uint16_t{});
    case FI_INT32:
      return visit(int32_t{});
    case FI_UINT32:
      return visit(uint32_t{});
    case FI_INT64:
      return visit(int64_t{});
    case FI_UINT64:
      return visit(uint64_t{});
    case FI_INT128:
      return visit(Int128{});
    case FI_UINT128:
      return visit(Uint128{});
    case FI_FLOAT:
      return visit(float{});
    case FI_DOUBLE:
      return visit(double{});
    case FI_LONG_DOUBLE:
      return visit(0.0L);
    case FI_FLOAT_COMPLEX:
      return visit(std::complex<float>{});
    case FI_DOUBLE_COMPLEX:
      return visit(std::complex<double>{});
    case FI_LONG_DOUBLE_COMPLEX:
      return visit(std::complex<long double>{});
    default:
      return unknown;
  }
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

// The target's new value. Where it stays as it is, returns false, so that its bits are left alone.
template <class T>
bool combine(fi_op op, T target, T operand, T compare, T& updated) noexcept {
  const auto truth = [](bool value) { return value ? T(1) : T(0); };
  const T zero{};
  updated = operand;
  switch (op) {
    case FI_ATOMIC_WRITE:
      return true;
    case FI_CSWAP:
      return compare == target;
    case FI_CSWAP_NE:
      return compare != target;
    case FI_SUM:
      updated = static_cast<T>(for_arithmetic(target) + for_arithmetic(operand));
      return true;
    case FI_PROD:
      updated = static_cast<T>(for_arithmetic(target) * for_arithmetic(operand));
      return true;
    case FI_LOR:
      updated = truth(target != zero || operand != zero);
      return true;
    case FI_LAND:
      updated = truth(target != zero && operand != zero);
      return true;
    case FI_LXOR:
      updated = truth((target != zero) != (operand != zero));
      return true;
    default:
      break;
  }
  if constexpr (is_ordered<T>) {
    switch (op) {
      case FI_MIN:
        return operand < target;
      case FI_MAX:
        return operand > target;
      case FI_CSWAP_LE:
        return compare <= target;
      case FI_CSWAP_LT:
        return compare < target;
      case FI_CSWAP_GE:
        return compare >= target;
      case FI_CSWAP_GT:
        return compare > target;
      default:
        break;
    }
  }
  if constexpr (is_integer<T>) {
    switch (op) {
      case FI_BOR:
        updated = target | operand;
        return true;
      case FI_BAND:
        updated = target & operand;
        return true;
      case FI_BXOR:
        updated = target ^ operand;
        return true;
      case FI_MSWAP:
        updated = (operand & compare) | (target & ~compare);
        return true;
      default:
        break;
    }
  }
  return false;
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

template <size_t Bytes>
using Word = std::conditional_t<
    Bytes == 1, uint8_t,
    std::conditional_t<Bytes == 2, uint16_t, std::conditional_t<Bytes == 4, uint32_t, uint64_t>>>;

// Copies the element's old bits to `result`, unless that is null.
template <class T>
void update(fi_op op, std::byte* element, T operand, T compare, std::byte* result) noexcept {
  T updated{};
  if constexpr (sizeof(T) <= sizeof(uint64_t)) {
    using Bits = Word<sizeof(T)>;
    if (reinterpret_cast<uintptr_t>(element) % sizeof(T) == 0) {
      const std::atomic_ref<Bits> word(*reinterpret_cast<Bits*>(element));
      Bits old = word.load();
      while (combine(op, std::bit_cast<T>(old), operand, compare, updated) &&
             !word.compare_exchange_weak(old, std::bit_cast<Bits>(updated))) {
      }
      if (result != nullptr) std::memcpy(result, &old, sizeof old);
      return;
    }
  }
  WideElementLock::lock();
  if (result != nullptr) std::memcpy(result, element, sizeof(T));
  if (combine(op, load<T>(element, 0), operand, compare, updated)) std::memcpy(element, &updated, sizeof(T));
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
