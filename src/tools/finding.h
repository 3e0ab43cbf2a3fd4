// One conclusion of a report, in words.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/enum_name.h"

namespace pinion {

// A problem stops or breaks a job; a warning only slows it.
enum class Severity : uint8_t { ok, note, warning, problem };

inline const char* name_of(Severity severity) noexcept {
  return enum_name(severity, {"ok", "note", "warning", "problem"});
}

struct Finding {
  Severity severity;
  std::string topic;  // a stable word, for scripts
  std::string text;
  std::string cure;
};

using Findings = std::vector<Finding>;

}  // namespace pinion
