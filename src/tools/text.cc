#include "tools/text.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "tools/files.h"

namespace pinion {
namespace {

std::string painted(const std::string& text, const char* code, const Style& style) {
  return style.colour ? fmt::format("\033[{}m{}\033[0m", code, text) : text;
}

// Breaks at spaces. Every line but the first is indented; the caller has filled the first as far.
std::string wrapped(std::string_view text, size_t indent, size_t columns) {
  const size_t width = std::max(columns, indent + 30) - indent;
  std::string lines;
  while (text.size() > width) {
    size_t space = text.rfind(' ', width);
    if (space == std::string_view::npos) space = text.find(' ');
    if (space == std::string_view::npos) break;
    lines.append(text.substr(0, space)).append("\n").append(indent, ' ');
    text.remove_prefix(space + 1);
  }
  return lines.append(text).append("\n");
}

std::string scaled(double value, const char* unit) {
  std::string number = fmt::format("{:.1f}", value);
  if (number.ends_with(".0")) number.resize(number.size() - 2);
  return number + " " + unit;
}

}  // namespace

std::string count_text(uint64_t count) {
  std::string digits = std::to_string(count);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string counted(uint64_t count, std::string_view noun) {
  const char* plural = noun.ends_with('s') ? "es" : "s";
  return fmt::format("{} {}{}", count_text(count), noun, count == 1 ? "" : plural);
}

std::string times_text(uint64_t count) { return count == 1 ? "once" : counted(count, "time"); }

std::string bytes_text(uint64_t bytes) {
  if (bytes == UINT64_MAX) return "unlimited";
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  size_t unit = 0;
  for (; value >= 1023.95; value /= 1024) ++unit;
  return scaled(value, units.at(unit));
}

std::string duration_text(uint64_t ns) {
  const double seconds = static_cast<double>(ns) / 1e9;
  if (seconds < 1e-3) return scaled(seconds * 1e6, "us");
  if (seconds < 1) return scaled(seconds * 1e3, "ms");
  if (seconds < 120) return scaled(seconds, "s");
  return seconds < 7200 ? scaled(seconds / 60, "min") : scaled(seconds / 3600, "h");
}

std::string joined(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) text.append(&part == parts.data() ? "" : separator).append(part);
  return text;
}

std::string printable(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool c1_control = byte >= 0x80 && byte < 0xa0 && shown.ends_with('\xc2');
    if (c1_control) shown.pop_back();
    shown += byte < ' ' || byte == 0x7f || c1_control ? '?' : c;
  }
  return shown;
}

std::string shell_word(std::string_view text) {
  constexpr std::string_view plain = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789/._-+:,@";
  if (!text.empty() && text.find_first_not_of(plain) == std::string_view::npos) return std::string(text);
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return word + "'";
}

std::string double_quoted(std::string_view text, std::string_view special) {
  std::string result = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\' || special.find(c) != std::string_view::npos) result += '\\';
    result += c;
  }
  return result + '"';
}

Style Style::of_stdout() {
  if (isatty(STDOUT_FILENO) == 0) return {.columns = first_number(variable("COLUMNS")).value_or(SIZE_MAX)};
  winsize window{};
  const bool sized = ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 0;
  return {.colour = variable("NO_COLOR").empty() && variable("TERM") != "dumb",
          .columns = sized ? std::min<size_t>(window.ws_col, 120) : 80};
}

std::string Style::bold(const std::string& text) const { return painted(text, "1", *this); }

std::string table_text(std::string_view alignment, const std::vector<Row>& rows, const Style& style) {
  std::vector<size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t column = 0; column < row.size(); ++column) {
      widths.at(column) = std::max(widths.at(column), row[column].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - row[column].size(), ' ');
      line += "  " + printable(alignment[column] == 'r' ? padding + row[column] : row[column] + padding);
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += (&row == rows.data() ? painted(line, "2", style) : line) + "\n";
  }
  return text;
}

std::string findings_text(const Findings& findings, const Style& style) {
  constexpr std::array labels{"ok", "note", "warning", "PROBLEM"};
  constexpr std::array colours{"32", "36", "33", "1;31"};
  size_t topic_width = 0;
  for (const Finding& finding : findings) topic_width = std::max(topic_width, finding.topic.size());
  const size_t indent = topic_width + 13;
  std::string text;
  for (const Finding& finding : findings) {
    const auto level = static_cast<size_t>(finding.severity);
    text += fmt::format("  {}  {:{}}  {}",
                        painted(fmt::format("{:7}", labels.at(level)), colours.at(level), style),
                        finding.topic, topic_width, wrapped(printable(finding.text), indent, style.columns));
    if (finding.cure.empty()) continue;
    text += std::string(indent, ' ') + style.bold("Cure: ") +
            wrapped(printable(finding.cure), indent + 6, style.columns);
  }
  return text;
}

void print_out(std::string_view text) {
  if (!write_all(STDOUT_FILENO, text)) cannot("write the report");
}

void print_error(std::string_view message) {
  std::ignore = write_all(STDERR_FILENO, "pinion: " + printable(message) + "\n");
}

}  // namespace pinion
