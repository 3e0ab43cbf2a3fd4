#include "tools/check/charts.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "tools/check/report.h"
#include "tools/files.h"
#include "tools/json.h"

namespace pinion::check {
namespace {

constexpr size_t max_process_rows = 24;
constexpr size_t max_labels = 32;
constexpr size_t max_label_bytes = 24;
constexpr int curve_colours = 8;

struct Axis {
  std::vector<std::string> labels;
  std::vector<size_t> place_of;  // by member
};

Axis axis_of(const Run& run) {
  Axis axis;
  std::map<std::string, size_t> places;
  const bool by_process = run.members.size() <= max_process_rows;
  for (const Member& member : run.members) {
    const std::string label = by_process ? fmt::format("{} #{}", member.host, member.rank) : member.host;
    const auto [place, added] = places.emplace(label, axis.labels.size());
    if (added)
      axis.labels.push_back(
          label.size() > max_label_bytes ? "..." + label.substr(label.size() - max_label_bytes + 3) : label);
    axis.place_of.push_back(place->second);
  }
  return axis;
}

struct Cell {
  enum class Mark : uint8_t { untested, fine, slow, failed };
  Mark mark = Mark::untested;
  uint64_t speed = 0;
  std::string title;
};

Cell cell_of(const Run& run, const Test& test, size_t sender, bool slow) {
  const Side& from = test.sides.at(sender);
  const Side& to = test.sides.at(1 - sender);
  const std::string title = run.port_of(from) + " to " + run.port_of(to) + ": ";
  if (test.state != Test::State::done) return {Cell::Mark::untested, 0, title + "left out"};
  if (test.failed()) {
    const std::string& detail = (from.outcome.fault >= to.outcome.fault ? from : to).outcome.detail;
    return {Cell::Mark::failed, 0, title + (detail.empty() ? "failed" : detail)};
  }
  const uint64_t speed = from.outcome.bytes_per_second;
  return {slow && speed < 2 * test.slower_direction() ? Cell::Mark::slow : Cell::Mark::fine, speed,
          title + speed_text(speed) + ", " + latency_text(test.sides[0].outcome.latency_ns)};
}

// Where several tests share a cell, it shows the worst.
std::map<std::pair<size_t, size_t>, Cell> cells_of(const Run& run, const Verdict& verdict, const Path& path,
                                                   const Axis& axis) {
  std::map<std::pair<size_t, size_t>, Cell> cells;
  for (size_t index = 0; index < run.tests.size(); ++index) {
    const Test& test = run.tests[index];
    for (size_t sender = 0; sender < 2 && test.path == path; ++sender) {
      const Cell cell = cell_of(run, test, sender, verdict.slow.contains(index));
      Cell& shown = cells[{axis.place_of[test.sides.at(sender).member],
                           axis.place_of[test.sides.at(1 - sender).member]}];
      if (shown.title.empty() || std::pair(cell.mark, shown.speed) > std::pair(shown.mark, cell.speed))
        shown = cell;
    }
  }
  return cells;
}

std::string cell_svg(const Cell& cell, double x, double y, double side, uint64_t full_speed) {
  constexpr std::array classes{"untested", "fine", "slow", "failed"};
  const double share =
      std::min(1.0, static_cast<double>(cell.speed) / static_cast<double>(std::max<uint64_t>(full_speed, 1)));
  const double gap = side >= 8 ? 2 : 0;
  const bool fine = cell.mark == Cell::Mark::fine;
  std::string svg = fmt::format(
      R"(<g class="{}"><title>{}</title><rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"{}/>)",
      classes.at(static_cast<size_t>(cell.mark)), html_text(cell.title), x, y, side - gap, side - gap,
      fine ? fmt::format(R"( fill-opacity="{:.2f}")", 0.08 + 0.62 * share) : "");
  const auto label = [&](double dy, const std::string& text) {
    return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="middle">{}</text>)", x + (side - gap) / 2,
                       y + side / 2 + dy, text);
  };
  if (side >= 40 && cell.mark == Cell::Mark::failed) svg += label(3, "failed");
  if (side >= 40 && cell.speed > 0) {
    const std::vector<std::string> words = split(speed_text(cell.speed), ' ');
    svg += label(-3, words[0]) + label(11, words[1]);
  }
  return svg + "</g>";
}

struct Spread {
  double least, median, most;
};
using Curve = std::map<uint64_t, Spread>;  // by size

Curve curve_of(const Run& run, const Path& path, Measure measure) {
  std::map<uint64_t, std::vector<double>> values;
  for (const Test& test : run.tests) {
    if (test.path != path) continue;
    for (const CurvePoint& point : test.sides[0].outcome.curve) {
      const uint64_t value = measure == Measure::latency ? point.latency_ns : point.bytes_per_second * 8;
      values[std::max<uint64_t>(point.bytes, 1)].push_back(static_cast<double>(std::max<uint64_t>(value, 1)));
    }
  }
  Curve curve;
  for (auto& [bytes, all] : values) {
    std::ranges::sort(all);
    curve[bytes] = {all.front(), all[all.size() / 2], all.back()};
  }
  return curve;
}

// Both axes are logarithmic.
struct Plot {
  static constexpr double width = 520, height = 300, left = 72, right = 496, top = 12, bottom = 268;
  double lowest_decade = 0, highest_decade = 0;

  [[nodiscard]] static double x(uint64_t bytes) {
    return left + (right - left) * std::log2(static_cast<double>(bytes) / latency_bytes) /
                      std::log2(double{bandwidth_bytes} / latency_bytes);
  }
  [[nodiscard]] double y(double value) const {
    return bottom - (bottom - top) * (std::log10(value) - lowest_decade) / (highest_decade - lowest_decade);
  }
  [[nodiscard]] std::string point(uint64_t bytes, double value) const {
    return fmt::format("{:.1f},{:.1f} ", x(bytes), y(value));
  }
  [[nodiscard]] std::string level(double value, const char* kind) const {
    return fmt::format(R"(<line class="{0}" x1="{1}" x2="{2}" y1="{3:.1f}" y2="{3:.1f}"/>)", kind, left,
                       right, y(value));
  }
};

std::string grid_svg(const Plot& plot, const Curve& sizes, Measure measure) {
  std::string svg;
  for (auto decade = static_cast<int>(plot.lowest_decade); decade <= plot.highest_decade; ++decade) {
    const double value = std::pow(10, decade);
    const std::string label = measure == Measure::latency ? latency_text(static_cast<uint64_t>(value))
                                                          : speed_text(static_cast<uint64_t>(value / 8));
    svg += plot.level(value, "grid") + fmt::format(R"(<text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
                                                   Plot::left - 8, plot.y(value) + 4, label);
  }
  for (const auto& [bytes, spread] : sizes) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", Plot::x(bytes),
                       Plot::bottom + 20, bytes_text(bytes));
  }
  return svg;
}

std::string curve_svg(const Plot& plot, const Curve& curve, int colour) {
  std::string line, upper, lower;
  for (const auto& [bytes, spread] : curve) {
    line += plot.point(bytes, spread.median);
    upper += plot.point(bytes, spread.most);
    lower.insert(0, plot.point(bytes, spread.least));
  }
  return fmt::format(R"(<g class="path{}"><polygon points="{}{}"/><polyline points="{}"/></g>)",
                     colour % curve_colours, upper, lower, line);
}

}  // namespace

std::string html_text(const std::string& text) {
  std::string escaped;
  for (const char c : valid_utf8(printable(text))) {
    const bool special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", int{c}) : std::string(1, c);
  }
  return escaped;
}

std::string heat_map(const Run& run, const Verdict& verdict, const Path& path) {
  const Axis axis = axis_of(run);
  const size_t count = axis.labels.size();
  const double side = std::clamp(720.0 / static_cast<double>(count), 1.0, 52.0);
  const double square = side * static_cast<double>(count);
  const double margin =
      12 + 7 * static_cast<double>(std::ranges::max(axis.labels, {}, &std::string::size).size());
  const double head = margin * 0.75;
  std::string svg = fmt::format(
      R"(<svg role="img" aria-label="Bandwidth of each pair on {0}" viewBox="0 0 {1:.0f} {2:.0f}" width="{1:.0f}">)"
      R"(<rect class="board" x="{3:.1f}" y="{4:.1f}" width="{5:.1f}" height="{5:.1f}"/>)",
      path.name(), margin + square + head - side / 2, head + square + 2, margin - 2, head - 2, square + 2);
  for (size_t place = 0; place < count; place += (count + max_labels - 1) / max_labels) {
    const double middle = side * (static_cast<double>(place) + 0.5);
    svg +=
        fmt::format(R"svg(<text x="{1:.1f}" y="{2:.1f}" text-anchor="end">{0}</text>)svg"
                    R"svg(<text transform="translate({3:.1f} {4:.1f}) rotate(-45)">{0}</text>)svg",
                    html_text(axis.labels[place]), margin - 8, head + middle + 3, margin + middle, head - 7);
  }
  const PathFigures figures = figures_of(run, path);
  for (const auto& [place, cell] : cells_of(run, verdict, path, axis)) {
    svg += cell_svg(cell, margin + side * static_cast<double>(place.second),
                    head + side * static_cast<double>(place.first), side,
                    std::max(figures.rate, figures.best_speed));
  }
  return svg + "</svg>";
}

std::string curves(const Run& run, Measure measure) {
  std::vector<Curve> all;
  double least = INFINITY, most = 0, rate = 0;
  for (const Path& path : paths_of(run)) {
    for (const auto& [bytes, spread] : all.emplace_back(curve_of(run, path, measure))) {
      least = std::min(least, spread.least);
      most = std::max(most, spread.most);
    }
    if (measure == Measure::bandwidth)
      rate = std::max(rate, 8 * static_cast<double>(figures_of(run, path).rate));
  }
  if (most == 0) return {};
  const Plot plot{std::floor(std::log10(least)), std::floor(std::log10(std::max(most, rate))) + 1};
  std::string svg =
      fmt::format(R"(<svg role="img" aria-label="{0} by message size" viewBox="0 0 {1} {2}" width="{1}">)",
                  measure == Measure::latency ? "Latency" : "Bandwidth", Plot::width, Plot::height);
  svg += grid_svg(plot, std::ranges::max(all, {}, &Curve::size), measure);
  if (rate > 0) {
    svg += plot.level(rate, "rate") + fmt::format(R"(<text x="{}" y="{:.1f}">the port's rate, {}</text>)",
                                                  Plot::left + 4, plot.y(rate) - 5,
                                                  speed_text(static_cast<uint64_t>(rate / 8)));
  }
  for (size_t index = 0; index < all.size(); ++index)
    svg += curve_svg(plot, all[index], static_cast<int>(index));
  return svg + "</svg>";
}

std::string curve_legend(const Run& run) {
  std::string html;
  int colour = 0;
  for (const Path& path : paths_of(run))
    html += fmt::format(R"(<span><i class="path{}"></i>{}</span>)", colour++ % curve_colours, path.name());
  return html;
}

}  // namespace pinion::check
