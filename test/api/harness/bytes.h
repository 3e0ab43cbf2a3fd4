// The buffers that tests post, and contents whose every byte tells where it belongs. They may be device
// memory (see device_buffers.h), so a test that is to run there reaches them only through these functions.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "api/harness/device_buffers.h"

namespace pinion::test {

inline constexpr size_t kib = 1024;
inline constexpr size_t mib = 1024 * kib;

// A shorter pattern is a prefix of a longer one with the same seed.
void fill(std::span<uint8_t> bytes, uint64_t seed);
void wipe(std::span<uint8_t> bytes, uint8_t with = 0);

template <class T>
T value_of(const T& element) {
  T value{};
  copy_bytes(&value, &element, sizeof value);
  return value;
}

template <class T>
void set_value(T& element, std::type_identity_t<T> value) {
  copy_bytes(&element, &value, sizeof value);
}

// Like a vector of fixed size.
template <class T>
class Array {
 public:
  Array() = default;
  explicit Array(size_t count) : Array(count, Unset{}) {
    wipe({reinterpret_cast<uint8_t*>(data_), count * sizeof(T)});
  }
  Array(size_t count, T each) : Array(std::vector<T>(count, each)) {}
  explicit Array(std::span<const T> values) : Array(values.size(), Unset{}) {
    copy_bytes(data_, values.data(), values.size_bytes());
  }
  Array(std::initializer_list<T> values) : Array(std::span(values.begin(), values.size())) {}
  Array(const Array& other) : Array(std::span<const T>(other)) {}
  Array(Array&& other) noexcept { swap(other); }
  Array& operator=(Array other) noexcept {
    swap(other);
    return *this;
  }
  ~Array() { free_buffer(data_); }

  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] T* data() { return data_; }
  [[nodiscard]] const T* data() const { return data_; }
  [[nodiscard]] T* begin() { return data_; }
  [[nodiscard]] const T* begin() const { return data_; }
  [[nodiscard]] T* end() { return data_ + size_; }
  [[nodiscard]] const T* end() const { return data_ + size_; }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }

  [[nodiscard]] std::vector<T> on_host() const {
    std::vector<T> values(size_);
    copy_bytes(values.data(), data_, size_ * sizeof(T));
    return values;
  }

 private:
  struct Unset {};
  Array(size_t count, Unset /*tag*/)
      : data_(count != 0 ? static_cast<T*>(allocate_buffer(count * sizeof(T))) : nullptr), size_(count) {}

  void swap(Array& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  T* data_ = nullptr;
  size_t size_ = 0;
};

using Bytes = Array<uint8_t>;

template <class T>
class Value {
 public:
  explicit Value(T value = {}) : one_{value} {}

  [[nodiscard]] T get() const { return value_of(one_[0]); }
  void set(T value) { set_value(one_[0], value); }
  [[nodiscard]] T* data() { return one_.data(); }
  [[nodiscard]] const T* data() const { return one_.data(); }

 private:
  Array<T> one_;
};

Bytes pattern(size_t length, uint64_t seed);

// On failure, these name the first byte that differs.
testing::AssertionResult same(std::span<const uint8_t> actual, std::span<const uint8_t> expected);
testing::AssertionResult holds(std::span<const uint8_t> actual, uint64_t seed);
testing::AssertionResult all_zero(std::span<const uint8_t> actual);

}  // namespace pinion::test
