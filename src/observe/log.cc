// g++ 13 sees overruns that are not there in fmt's arithmetic on large numbers.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Warray-bounds"
#pragma GCC diagnostic ignored "-Wstringop-overflow"
#endif

#include "observe/log.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstring>
#include <locale>

// The plugin must not need libfmt at run time. Compiling fmt in this one file is quickest, but names the
// internals of version 9.1, so configure makes any other version header-only.
#ifndef FMT_HEADER_ONLY
#include <fmt/format-inl.h>

namespace fmt::detail {
template auto dragonbox::to_decimal(float) noexcept -> dragonbox::decimal_fp<float>;
template auto dragonbox::to_decimal(double) noexcept -> dragonbox::decimal_fp<double>;
template locale_ref::locale_ref(const std::locale&);
template auto locale_ref::get<std::locale>() const -> std::locale;
template auto thousands_sep_impl(locale_ref) -> thousands_sep_result<char>;
template auto decimal_point_impl(locale_ref) -> char;
template void buffer<char>::append(const char*, const char*);
template void vformat_to(buffer<char>&, string_view, basic_format_args<FMT_BUFFER_CONTEXT(char)>, locale_ref);
}  // namespace fmt::detail
#endif

#include "base/os/cancel_state.h"

namespace pinion {
namespace {

using Line = std::array<char, 1024>;

std::atomic<const LogSink*> installed_sink{nullptr};
std::atomic<LogSite*> warned_sites{nullptr};
std::atomic<uint64_t> warnings{0};

bool sink_wants(LogLevel level) noexcept {
  const LogSink* sink = installed_sink.load(std::memory_order_acquire);
  return sink != nullptr && sink->enabled(level);
}

// libfabric logs nothing unless FI_LOG_LEVEL is set, and a warning must be seen without it.
void write_to_stderr(const char* line) noexcept {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  std::array<char, sizeof(Line) + sizeof host + 32> text{};
  const int length =
      std::snprintf(text.data(), text.size(), "pinion [%s:%d]: %s\n", host.data(), getpid(), line);
  if (length > 0) std::ignore = ::write(STDERR_FILENO, text.data(), static_cast<size_t>(length));
}

void emit(LogLevel level, const LogSite& site, const char* line) noexcept {
  const Uncancellable uncancellable;
  const LogSink* sink = installed_sink.load(std::memory_order_acquire);
  if (sink != nullptr && sink->enabled(level)) {
    sink->write(level, site, line);
  } else if (level == LogLevel::warn) {
    write_to_stderr(line);
  }
}

// Text from users and peers must not forge a line or drive the terminal.
void format_line(Line& line, fmt::string_view format, fmt::format_args args) noexcept {
  try {
    char* end = fmt::vformat_to_n(line.data(), line.size() - 48, format, args).out;
    std::replace_if(
        line.data(), end, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  } catch (const std::exception&) {
    std::ignore =
        std::snprintf(line.data(), line.size(), "%.*s", static_cast<int>(format.size()), format.data());
  }
}

void append_count(Line& line, uint64_t hits) noexcept {
  const size_t used = std::strlen(line.data());
  std::ignore = std::snprintf(line.data() + used, line.size() - used, " (seen %llu times)",
                              static_cast<unsigned long long>(hits));
}

bool is_power_of_thousand(uint64_t count) noexcept {
  while (count % 1000 == 0) count /= 1000;
  return count == 1;
}

void remember(LogSite& site, const Line& line) noexcept {
  std::memcpy(site.summary, line.data(), sizeof site.summary - 1);
  if (line[sizeof site.summary - 1] != '\0') std::memcpy(&site.summary[sizeof site.summary - 4], "...", 4);
  site.next = warned_sites.load(std::memory_order_relaxed);
  while (!warned_sites.compare_exchange_weak(site.next, &site, std::memory_order_release)) {
  }
}

}  // namespace

void set_log_sink(const LogSink* sink) noexcept { installed_sink.store(sink, std::memory_order_release); }

bool log_enabled(LogLevel level) noexcept { return level == LogLevel::warn || sink_wants(level); }

uint64_t warning_count() noexcept { return warnings.load(std::memory_order_relaxed); }

void log_formatted(LogLevel level, LogSite& site, fmt::string_view format, fmt::format_args args) noexcept {
  const int saved_errno = errno;
  uint64_t hits = 0;
  if (level == LogLevel::warn) {
    warnings.fetch_add(1, std::memory_order_relaxed);
    hits = site.hits.fetch_add(1, std::memory_order_relaxed) + 1;
    if (is_power_of_thousand(hits)) {
      site.reported.store(hits, std::memory_order_relaxed);
    } else if (sink_wants(LogLevel::debug)) {
      level = LogLevel::debug;
    } else {
      return;
    }
  }
  Line line{};
  format_line(line, format, args);
  if (hits == 1) remember(site, line);
  if (hits > 1) append_count(line, hits);
  emit(level, site, line.data());
  errno = saved_errno;
}

void log_repeat_counts() noexcept {
  for (LogSite* site = warned_sites.load(std::memory_order_acquire); site != nullptr; site = site->next) {
    const uint64_t hits = site->hits.load(std::memory_order_relaxed);
    if (site->reported.exchange(hits, std::memory_order_relaxed) == hits) continue;
    Line line{};
    std::memcpy(line.data(), site->summary, sizeof site->summary);
    append_count(line, hits);
    emit(LogLevel::warn, *site, line.data());
  }
}

}  // namespace pinion
