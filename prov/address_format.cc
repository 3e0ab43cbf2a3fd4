#include "prov/address_format.h"

#include <netdb.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>

#include "prov/objects/object.h"

namespace pinion {
namespace {

// FI_SOCKADDR_IP of libfabric 2.x, which the headers of this build may not know.
constexpr uint32_t sockaddr_ip = 17;
constexpr std::string_view uri_scheme = "fi_sockaddr";
constexpr size_t max_uri_bytes = 1024;

// Splits fi_sockaddr_in://10.0.0.1:47000 or fi_sockaddr_in6://[::1]:47000. By fi_getinfo(3), "/fields" and a
// "?query" may follow, and none of them means anything here.
void split_uri(std::string_view text, std::string& node, std::string& service) {
  const size_t scheme_end = text.find("://");
  if (!text.starts_with(uri_scheme) || scheme_end == std::string_view::npos) return;
  text.remove_prefix(scheme_end + 3);
  text = text.substr(0, text.find_first_of("/?"));
  const bool bracketed = text.starts_with('[');
  const size_t node_end = std::min(text.find(bracketed ? ']' : ':'), text.size());
  node = bracketed ? text.substr(1, node_end - 1) : text.substr(0, node_end);
  const size_t colon = text.find(':', node_end);
  if (colon < text.size() - 1) service = text.substr(colon + 1);
}

// getaddrinfo takes any number, and cuts it to 16 bits.
bool port_overflows(const std::string& service) {
  char* end = nullptr;
  return std::strtoull(service.c_str(), &end, 10) > UINT16_MAX && *end == '\0';
}

bool is_uri(const char* text) noexcept { return std::strncmp(text, uri_scheme.data(), sizeof(char*)) == 0; }

}  // namespace

bool AddressFormat::is_offered() const noexcept {
  return code_ <= FI_SOCKADDR_IN6 || code_ == FI_ADDR_STR || code_ == sockaddr_ip;
}

uint16_t AddressFormat::family() const noexcept {
  if (code_ == FI_SOCKADDR_IN) return AF_INET;
  return code_ == FI_SOCKADDR_IN6 ? AF_INET6 : AF_UNSPEC;
}

uint32_t AddressFormat::answer_for(const Address& source) const noexcept {
  if (code_ != FI_FORMAT_UNSPEC && code_ != FI_SOCKADDR) return code_;
  return source.family == AF_INET6 ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
}

std::optional<Address> AddressFormat::read(const void* data, size_t length) const {
  if (code_ != FI_ADDR_STR || data == nullptr) return Address::from_sockaddr(data, length);
  const auto* characters = static_cast<const char*>(data);
  const std::string text(characters, strnlen(characters, std::min(length, max_uri_bytes)));
  return is_uri(text.c_str()) ? resolve(text.c_str(), nullptr, AF_UNSPEC, false) : std::nullopt;
}

std::optional<Address> AddressFormat::read_next(const char*& array) const {
  if (code_ != FI_ADDR_STR) {
    Address form{.family = family()};
    if (form.family == AF_UNSPEC) std::memcpy(&form.family, array, sizeof form.family);
    return read(std::exchange(array, array + form.sockaddr_bytes()), form.sockaddr_bytes());
  }
  // fi_av(3) asks for an array of pointers, and programs written for libfabric 1.x pass the strings end to
  // end. No pointer to user memory spells the start of a URI.
  const char* text = array;
  if (is_uri(array)) {
    array += std::strlen(text) + 1;
  } else {
    std::memcpy(static_cast<void*>(&text), std::exchange(array, array + sizeof text), sizeof text);
  }
  return read(text);
}

int AddressFormat::write(const Address& address, void* into, size_t* length) const {
  if (length == nullptr || (into == nullptr && *length != 0)) return -FI_EINVAL;
  const sockaddr_storage storage = address.to_sockaddr();
  std::string bytes(reinterpret_cast<const char*>(&storage), address.sockaddr_bytes());
  if (code_ == FI_ADDR_STR) {
    bytes = (address.family == AF_INET6 ? "fi_sockaddr_in6://" : "fi_sockaddr_in://") + address.text() + '\0';
    if (*length != 0 && *length < bytes.size()) bytes[*length - 1] = '\0';
  }
  const size_t room = std::exchange(*length, bytes.size());
  if (room != 0) bytes.copy(static_cast<char*>(into), room);
  return room < bytes.size() ? -FI_ETOOSMALL : 0;
}

void AddressFormat::store(const Address& address, void*& field, size_t& length) const {
  length = 0;
  write(address, nullptr, &length);
  std::free(std::exchange(field, std::malloc(length)));
  if (field == nullptr) throw std::bad_alloc();
  write(address, field, &length);
}

Address source_of(const fi_info& info) {
  const AddressFormat format(info.addr_format);
  if (info.src_addr == nullptr) return {.family = format.family()};
  const auto source = format.read(info.src_addr, info.src_addrlen);
  if (!source) throw Refusal(FI_EINVAL, "src_addr is not a whole IPv4 or IPv6 address");
  return *source;
}

std::optional<Address> resolve(const char* node, const char* service, uint16_t family, bool numeric) {
  std::string host = node != nullptr ? node : "";
  std::string port = service != nullptr && *service != '\0' ? service : "0";
  if (node != nullptr) split_uri(node, host, port);
  const addrinfo hints{.ai_flags = AI_PASSIVE | (numeric ? AI_NUMERICHOST : 0),
                       .ai_family = family,
                       .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int failure = port_overflows(port)
                          ? EAI_SERVICE
                          : getaddrinfo(host.empty() ? nullptr : host.c_str(), port.c_str(), &hints, &first);
  if (failure != 0) {
    PINION_INFO("cannot resolve node '{}', service '{}': {}", host, port, gai_strerror(failure));
    return std::nullopt;
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  const addrinfo* best = first;
  while (best != nullptr && best->ai_family != AF_INET) best = best->ai_next;
  if (best == nullptr) best = first;
  Address address = Address::from_sockaddr(best->ai_addr, best->ai_addrlen).value_or(Address{});
  if (host.empty()) address.family = family;
  return address;
}

}  // namespace pinion
