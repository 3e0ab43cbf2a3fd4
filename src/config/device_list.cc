#include "config/device_list.h"

#include <arpa/inet.h>

#include <algorithm>

#include "base/os/files.h"
#include "config/settings_text.h"

namespace pinion {
namespace {

constexpr size_t max_name_bytes = 63;

std::optional<Address> parse_ip(const std::string& text) {
  for (const uint16_t family : {AF_INET, AF_INET6}) {
    Address address{.family = family};
    if (inet_pton(family, text.c_str(), address.ip.data()) == 1) return address;
  }
  return std::nullopt;
}

std::optional<DeviceName> parse_name(const std::string& text) {
  const size_t slash = text.find('/');
  if (const std::optional<Address> ip = parse_ip(text.substr(0, slash))) {
    const uint64_t longest = ip->family == AF_INET ? 32 : 128;
    const std::optional<uint64_t> bits = slash == text.npos ? longest : parse_count(text.substr(slash + 1));
    if (!bits || *bits > longest) return std::nullopt;
    return DeviceName{text, Subnet{*ip, static_cast<uint8_t>(*bits)}};
  }
  const size_t colon = text.find_first_of(":/");
  const std::string device = text.substr(0, colon);
  // A number may be meant as the place of a device in a list.
  const bool is_number = device.find_first_not_of("0123456789.") == text.npos;
  if (is_number || device.size() > max_name_bytes || device.find('^') != text.npos) return std::nullopt;
  if (colon == text.npos) return DeviceName{device};
  const uint64_t port = parse_count(text.substr(colon + 1)).value_or(0);
  if (port < 1 || port > UINT8_MAX) return std::nullopt;
  return DeviceName{device + ":" + std::to_string(port)};
}

// Spaces separate names too, except beside the colon of a port.
std::vector<std::string> words_of(std::string text) {
  std::ranges::replace_if(
      text, [](char c) { return std::string_view(";\t\n\"'").find(c) != std::string_view::npos; }, ' ');
  std::vector<std::string> words;
  for (const std::string& part : split(text, ',')) {
    bool is_first = true;
    for (const std::string& word : split(part, ' ')) {
      const bool continues = !is_first && (word.starts_with(':') || words.back().ends_with(':'));
      if (!continues) words.emplace_back();
      words.back() += word;
      is_first = false;
    }
  }
  return words;
}

}  // namespace

std::optional<DeviceList> parse_device_list(std::string_view text) {
  DeviceList list;
  bool excluding = false;
  for (std::string word : words_of(std::string(text))) {
    excluding = excluding || word.starts_with('^');
    // NCCL's mark for an exact name, which ours always are.
    word.erase(0, word.find_first_not_of("^="));
    if (word.empty()) continue;
    std::optional<DeviceName> name = parse_name(word);
    if (!name) return std::nullopt;
    name->excluded = excluding;
    list.push_back(*name);
  }
  return list.empty() ? std::nullopt : std::optional(list);
}

std::string text_of(const DeviceList& list) {
  std::string text;
  for (const DeviceName& name : list) {
    if (!text.empty()) text += ',';
    if (name.excluded) text += '^';
    text += name.text;
  }
  return text;
}

}  // namespace pinion
