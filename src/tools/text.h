// Numbers, tables and findings as people read them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/stat.h"
#include "tools/finding.h"

namespace pinion {

std::string count_text(uint64_t count);                      // "4,000"
std::string counted(uint64_t count, std::string_view noun);  // "1 request", "4,000 requests"
std::string times_text(uint64_t count);                      // "once", "4,000 times"
std::string bytes_text(uint64_t bytes);                      // "1.5 MiB"; all ones is "unlimited"
std::string duration_text(uint64_t ns);                      // "2.5 s"
inline std::string count_text(const Stat& count) { return count_text(count.get()); }
inline std::string bytes_text(const Stat& bytes) { return bytes_text(bytes.get()); }
std::string joined(const std::vector<std::string>& parts, std::string_view separator = ", ");
// Names and paths must not forge a line or drive the terminal.
std::string printable(std::string_view text);
// As one word of a command that the user may paste.
std::string shell_word(std::string_view text);
// With a backslash before each quote, each backslash and each of `special`.
std::string double_quoted(std::string_view text, std::string_view special = "");

struct Style {
  bool colour = false;
  size_t columns = SIZE_MAX;

  // Colour and wrapping on a terminal. Elsewhere lines stay whole for grep, unless COLUMNS is set.
  static Style of_stdout();
  [[nodiscard]] std::string bold(const std::string& text) const;
};

using Row = std::vector<std::string>;
// `alignment` holds an l or an r for each column. The first row is the heading.
std::string table_text(std::string_view alignment, const std::vector<Row>& rows, const Style& style);
std::string findings_text(const Findings& findings, const Style& style);

// In one write where possible, so that the reports of several ranks do not mix. Throws Error.
void print_out(std::string_view text);
void print_error(std::string_view message);

}  // namespace pinion
