// A directory that lasts as long as a test.
#pragma once

#include <string>

namespace pinion::test {

class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::string& root() const { return root_; }
  [[nodiscard]] std::string path(const std::string& name) const { return root_ + "/" + name; }
  // Makes the directories on the way, and returns the file's path.
  std::string write(const std::string& name, const std::string& contents) const;
  void remove(const std::string& name) const;

 private:
  std::string root_;
};

std::string contents_of(const std::string& path);

}  // namespace pinion::test
