#include "config/settings_text.h"

#include <algorithm>
#include <charconv>
#include <span>
#include <vector>

#include "base/os/system.h"

namespace pinion {
namespace {

struct Unit {
  std::string_view spellings;  // each between bars
  uint64_t factor;
};

constexpr Unit byte_units[] = {{"||b|byte|bytes|", 1},
                               {"|k|kb|ki|kib|", uint64_t{1} << 10},
                               {"|m|mb|mi|mib|", uint64_t{1} << 20},
                               {"|g|gb|gi|gib|", uint64_t{1} << 30},
                               {"|t|tb|ti|tib|", uint64_t{1} << 40}};

constexpr Unit time_units[] = {{"|us|usec|", 1000},
                               {"|ms|msec|millisecond|milliseconds|", millisecond_ns},
                               {"||s|sec|secs|second|seconds|", second_ns},
                               {"|m|min|mins|minute|minutes|", 60 * second_ns},
                               {"|h|hr|hour|hours|", 3600 * second_ns},
                               {"|d|day|days|", 86400 * second_ns}};

bool is_one_of(std::string_view text, std::string_view spellings) {
  return text.find('|') == std::string_view::npos &&
         spellings.find("|" + lower_case(text) + "|") != std::string_view::npos;
}

std::optional<uint64_t> parse_digits(std::string_view text, int base) {
  uint64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value, base);
  return error == std::errc{} && stop == end ? std::optional(value) : std::nullopt;
}

// Integer arithmetic throughout: strtod would read the point by the host program's locale.
std::optional<uint64_t> scale(std::string_view number, uint64_t factor) {
  const size_t point = std::min(number.find('.'), number.size());
  const std::string_view fraction = number.substr(std::min(point + 1, number.size()));
  if (fraction.find('.') != std::string_view::npos) return std::nullopt;
  const std::optional<uint64_t> whole =
      point == 0 && !fraction.empty() ? 0 : parse_digits(number.substr(0, point), 10);
  uint64_t part = 0;
  for (auto digit = fraction.rbegin(); digit != fraction.rend(); ++digit)
    part = (part + static_cast<uint64_t>(*digit - '0') * factor) / 10;
  uint64_t value = 0;
  if (!whole || __builtin_mul_overflow(*whole, factor, &value) || __builtin_add_overflow(value, part, &value))
    return std::nullopt;
  return value;
}

std::optional<uint64_t> parse_quantity(std::string_view text, std::span<const Unit> units) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  for (const Unit& unit : units)
    if (is_one_of(trimmed(text.substr(digits)), unit.spellings))
      return scale(text.substr(0, digits), unit.factor);
  return std::nullopt;
}

}  // namespace

std::string_view trimmed(std::string_view text) noexcept {
  constexpr std::string_view padding = " \t\r\n\"'";
  const size_t first = text.find_first_not_of(padding);
  if (first == std::string_view::npos) return "";
  return text.substr(first, text.find_last_not_of(padding) - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower)
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  return lower;
}

std::optional<uint64_t> parse_count(std::string_view text) {
  return is_one_of(text.substr(0, 2), "|0x|") ? parse_digits(text.substr(2), 16) : parse_digits(text, 10);
}

std::optional<uint64_t> parse_bytes(std::string_view text) {
  const std::optional<uint64_t> plain = parse_count(text);
  return plain ? plain : parse_quantity(text, byte_units);
}

std::optional<uint64_t> parse_duration_ns(std::string_view text) { return parse_quantity(text, time_units); }

std::string usual_word(std::string_view text) {
  if (is_one_of(text, "|yes|y|true|on|1|enable|enabled|")) return "yes";
  if (is_one_of(text, "|no|n|false|off|0|disable|disabled|none|")) return "no";
  if (is_one_of(text, "|unlimited|inf|infinite|infinity|never|forever|max|")) return "unlimited";
  return is_one_of(text, "|default|auto|automatic|") ? "default" : lower_case(text);
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> table((a.size() + 1) * (b.size() + 1));
  const auto at = [&](size_t i, size_t j) -> size_t& { return table[i * (b.size() + 1) + j]; };
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        at(i, j) = i + j;
        continue;
      }
      const size_t change = a[i - 1] == b[j - 1] ? 0 : 1;
      at(i, j) = std::min({at(i - 1, j) + 1, at(i, j - 1) + 1, at(i - 1, j - 1) + change});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        at(i, j) = std::min(at(i, j), at(i - 2, j - 2) + 1);
    }
  }
  return at(a.size(), b.size());
}

}  // namespace pinion
