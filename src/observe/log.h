// Type-checked logging. Warnings are visible by default and counted rather than repeated.
#pragma once

#include <fmt/core.h>

#include <atomic>
#include <cstdint>

namespace pinion {

enum class LogLevel : uint8_t { warn, info, debug };

struct LogSite {
  const char* function;
  int line;
  std::atomic<uint64_t> hits{0};
  // For the closing count of repeats.
  std::atomic<uint64_t> reported{0};
  LogSite* next = nullptr;
  char summary[96] = {};
};

// Where lines go. Until one is installed, warnings go to stderr and the rest nowhere.
struct LogSink {
  bool (*enabled)(LogLevel level) noexcept;
  void (*write)(LogLevel level, const LogSite& site, const char* line) noexcept;
};

// `sink` must outlive its use; null restores the default.
void set_log_sink(const LogSink* sink) noexcept;
bool log_enabled(LogLevel level) noexcept;
// Writes one line for each warning that has repeated since it was last shown, with its count.
void log_repeat_counts() noexcept;
// Every warning raised in this process, shown or not.
uint64_t warning_count() noexcept;

void log_formatted(LogLevel level, LogSite& site, fmt::string_view format, fmt::format_args args) noexcept;

template <class... Args>
[[gnu::cold, gnu::noinline]] void log_at(LogLevel level, LogSite& site, fmt::format_string<Args...> format,
                                         Args&&... args) noexcept {
  log_formatted(level, site, format, fmt::make_format_args(args...));
}

}  // namespace pinion

#define PINION_LOG(level, ...)                                                           \
  do {                                                                                   \
    static ::pinion::LogSite pinion_site{__func__, __LINE__};                            \
    if (::pinion::log_enabled(level)) ::pinion::log_at(level, pinion_site, __VA_ARGS__); \
  } while (false)

// Shown the first time and then at every thousandfold count, so a site writes a handful of lines at most.
#define PINION_WARN(...) PINION_LOG(::pinion::LogLevel::warn, __VA_ARGS__)
#define PINION_INFO(...) PINION_LOG(::pinion::LogLevel::info, __VA_ARGS__)
#define PINION_DEBUG(...) PINION_LOG(::pinion::LogLevel::debug, __VA_ARGS__)
