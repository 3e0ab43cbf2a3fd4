#include "tools/check/messages.h"

#include "tools/files.h"

namespace pinion::check {
namespace {

// Each structure lists its fields once, for both directions.
void fields(auto& each, Rail& rail) {
  each(rail.name, rail.interface, rail.subnet, rail.bits_per_second, rail.software);
}
void fields(auto& each, Finding& finding) {
  each(finding.severity, finding.topic, finding.text, finding.cure);
}
void fields(auto& each, CurvePoint& point) { each(point.bytes, point.latency_ns, point.bytes_per_second); }
void fields(auto& each, Hello& hello) {
  Member& member = hello.member;
  each(hello.key, hello.version, member.rank, member.host, member.verbs_only, member.rails, member.findings);
}
void fields(auto& each, Order& order) {
  each(order.first, order.path, order.interface, order.depth, order.timeout_ns);
}
void fields(auto& each, Outcome& outcome) {
  each(outcome.fault, outcome.detail, outcome.monitor, outcome.latency_ns, outcome.bytes_per_second,
       outcome.curve);
}

constexpr uint64_t largest(Severity) { return static_cast<uint64_t>(Severity::problem); }
constexpr uint64_t largest(Fault) { return fault_count - 1; }
constexpr uint64_t largest(Depth) { return static_cast<uint64_t>(Depth::thorough); }
constexpr uint64_t largest(Path::Kind) { return static_cast<uint64_t>(Path::Kind::all_rails); }
template <std::integral T>
constexpr uint64_t largest(T) {
  return std::numeric_limits<T>::max();
}

struct Writer {
  Message message;

  void operator()(auto&... values) { (put(values), ...); }
  void put(std::string& text) { message.push_back(text); }
  void put(auto& number) { message.push_back(std::to_string(static_cast<uint64_t>(number))); }
  template <class T>
  void put(std::vector<T>& items) {
    message.push_back(std::to_string(items.size()));
    for (T& item : items) fields(*this, item);
  }
};

struct Reader {
  const Message& message;
  size_t next = 1;
  bool valid = true;

  void operator()(auto&... values) { (take(values), ...); }
  void take(std::string& text) {
    valid = valid && next < message.size();
    if (valid) text = message[next++];
  }
  template <class T>
  void take(T& number) {
    std::string text;
    take(text);
    const std::optional<uint64_t> value = first_number(text);
    valid = valid && value && *value <= largest(number);
    if (valid) number = static_cast<T>(*value);
  }
  template <class T>
  void take(std::vector<T>& items) {
    uint8_t count = 0;
    take(count);
    items.resize(count);
    for (T& item : items) fields(*this, item);
  }
};

Message write_message(const char* kind, auto value) {
  Writer writer{{kind}};
  fields(writer, value);
  return writer.message;
}

template <class T>
std::optional<T> read_message(const char* kind, const Message& message) {
  if (message[0] != kind) return std::nullopt;
  Reader reader{message};
  T value;
  fields(reader, value);
  return reader.valid && reader.next == message.size() ? std::optional(value) : std::nullopt;
}

}  // namespace

Message encode(const Hello& hello) { return write_message("hello", hello); }
Message encode(const Order& order) { return write_message("test", order); }
Message encode(const Outcome& outcome) { return write_message("outcome", outcome); }

std::optional<Hello> decode_hello(const Message& message) { return read_message<Hello>("hello", message); }
std::optional<Order> decode_order(const Message& message) { return read_message<Order>("test", message); }
std::optional<Outcome> decode_outcome(const Message& message) {
  return read_message<Outcome>("outcome", message);
}

}  // namespace pinion::check
