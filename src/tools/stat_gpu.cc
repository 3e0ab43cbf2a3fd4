#include "tools/stat_gpu.h"

namespace pinion {

std::string gpu_text(const GpuStats& stats, const Style& style) {
  bool used = false;
  std::vector<std::string> paths;
  for (const auto& path : gpu_paths) {
    used |= (stats.*path.member).get() != 0;
    paths.push_back(bytes_text((stats.*path.member).get()) + " " + path.help);
  }
  std::vector<Row> rows{{"CACHE", "HITS", "MISSES", "FREED", "EVICTED", "ENTRIES", "HOLDS"}};
  for (const auto& [name, member] : gpu_caches) {
    const GpuCacheStats& cache = stats.*member;
    used |= cache.misses.get() != 0;
    Row& row = rows.emplace_back(Row{name});
    for (const auto& field : gpu_cache_fields) row.push_back(count_text((cache.*field.member).get()));
    row.insert(row.end(), {count_text(cache.entries.get()), bytes_text(cache.bytes.get())});
  }
  if (!used) return "";
  return "\n" + style.bold("GPU memory") + ": " + joined(paths) + "\n" + table_text("lrrrrrr", rows, style);
}

}  // namespace pinion
