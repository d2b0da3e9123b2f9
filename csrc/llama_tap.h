// Copies named nodes out of a llama.cpp graph while it runs, as the context's `cb_eval`.
//
// llama.cpp asks about every node, some 1,000 times a step, which from Python would cost a tenth of
// the step. Nodes are opaque here and ggml's functions come as addresses, so the extension needs
// neither its headers nor its library, and does not depend on the layout of its structures.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace ulens {

struct LlamaTap {
  const char* (*name_of)(const void* node);  // ggml_get_name
  size_t (*bytes_of)(const void* node);      // ggml_nbytes
  void (*copy_out)(const void* node, void* to, size_t offset,
                   size_t bytes);  // ggml_backend_tensor_get
  std::vector<std::string> names;
  // For each name, its nodes' bytes since the last `watch`. A batch may be run in several parts.
  std::vector<std::vector<char>> copies;

  void watch(const std::vector<std::string>& wanted) {
    names = wanted;
    copies.resize(names.size());
    for (auto& copy : copies) copy.clear();
  }

  // With `ask`, says whether the node is wanted. Otherwise it is computed, and true means "go on".
  static bool on_node(void* node, bool ask, void* self) {
    auto& tap = *static_cast<LlamaTap*>(self);
    const char* name = tap.name_of(node);
    for (size_t i = 0; i < tap.names.size(); ++i) {
      if (tap.names[i] != name) continue;
      if (ask) return true;
      auto& copy = tap.copies[i];
      const size_t start = copy.size(), bytes = tap.bytes_of(node);
      copy.resize(start + bytes);
      tap.copy_out(node, copy.data() + start, 0, bytes);
    }
    return !ask;
  }
};

}  // namespace ulens
