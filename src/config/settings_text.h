// Values as people type them. Each parser ignores case, and gives nothing for text that it cannot read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace pinion {

// Without surrounding spaces and quotes.
std::string_view trimmed(std::string_view text) noexcept;
std::string lower_case(std::string_view text);

// Decimal, or hexadecimal after 0x.
std::optional<uint64_t> parse_count(std::string_view text);
// 65536, 64k, 64M, 64 mb, 1.5GiB. Every unit is a power of 1024.
std::optional<uint64_t> parse_bytes(std::string_view text);
// 500ms, 5s, 1.5 min. A bare number is seconds.
std::optional<uint64_t> parse_duration_ns(std::string_view text);
// The usual word for what `text` means: yes, no, unlimited or default. Any other text comes back in lower
// case.
std::string usual_word(std::string_view text);

// The number of insertions, deletions, changes and swaps of neighbours that turn one text into the other.
size_t edit_distance(std::string_view a, std::string_view b);

}  // namespace pinion
