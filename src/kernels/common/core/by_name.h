// A few values with a name each, in the order of their arrival.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace blocksparse {

// Checking a call takes some hundred lookups. Here most entries are passed over by their length
// alone, where a tree would compare their text.
template <class Value>
class ByName {
 public:
  const Value* find(std::string_view name) const {
    for (const auto& [own, value] : entries_) {
      if (own == name) return &value;
    }
    return nullptr;
  }

  // Adds the name if it is new, which may move the other values.
  Value& operator[](std::string_view name) {
    if (const Value* found = find(name)) return const_cast<Value&>(*found);
    return entries_.emplace_back(name, Value{}).second;
  }

  void reserve(size_t count) { entries_.reserve(count); }
  size_t size() const { return entries_.size(); }
  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  std::vector<std::pair<std::string, Value>> entries_;
};

}  // namespace blocksparse
