// Every report as JSON: one object on one line. The JSON library is slow to compile, so it stays behind
// this header.
#pragma once

#include <span>
#include <string>

namespace pinion {

namespace check {
struct Run;
struct Verdict;
}  // namespace check

struct DoctorReport;
struct Snapshot;
struct TraceFile;
struct TraceReport;

std::string check_json(const check::Run& run, const check::Verdict& verdict);
std::string doctor_json(const DoctorReport& report);
std::string stat_json(std::span<const Snapshot> snapshots);
std::string trace_json(const TraceFile& trace, const TraceReport& report);

// Quoted and escaped.
std::string json_string(const std::string& text);
// Bytes that are not UTF-8 become U+FFFD.
std::string valid_utf8(const std::string& text);

}  // namespace pinion
