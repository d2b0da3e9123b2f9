// Sorts a server's steps, a batch at a time, into the step records of its requests.
//
// In Python, anything that is done for each request of each step costs more than the launch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <unordered_map>
#include <vector>

namespace ulens {

class RowLog {
  struct Tag {
    int64_t position, token;
  };

 public:
  // It gets the rows that bear its key, for as long as it lives. The log must outlive it.
  class Request {
   public:
    Request(RowLog& log, int64_t key) : log_(log), key_(key) { log.open_[key] = this; }
    Request(const Request&) = delete;
    ~Request() {
      const auto found = log_.open_.find(key_);
      if (found != log_.open_.end() && found->second == this) log_.open_.erase(found);
    }

    // The rows of `count` tokens, of which the first was chosen at position `first`. Where a step
    // was run twice, the earlier run was thrown away. It ends before the first token that has no
    // row.
    std::vector<float> record(int64_t first, const int64_t* tokens, int64_t count) const {
      const size_t width = log_.width;
      std::vector<float> kept(count * width);
      std::vector<bool> found(count);
      for (size_t i = 0; i < size_; ++i) {
        const Tag& tag = *entry(i);
        const int64_t step = tag.position - first;
        if (step >= 0 && step < count && (tag.token == kAnyToken || tag.token == tokens[step])) {
          std::memcpy(&kept[step * width], &tag + 1, width * sizeof(float));
          found[step] = true;
        }
      }
      kept.resize((std::find(found.begin(), found.end(), false) - found.begin()) * width);
      return kept;
    }

   private:
    friend RowLog;
    static constexpr size_t kPerPage = 32;

    // A tag, and then its row.
    Tag* entry(size_t i) const { return &pages_[i / kPerPage][i % kPerPage * log_.entry_size_]; }

    void add(Tag tag, const float* row) {
      while (tag.token == kAnyToken && size_ && tag.position <= last_position_) {
        if (--size_) last_position_ = entry(size_ - 1)->position;
      }
      if (size_ == pages_.size() * kPerPage)
        pages_.emplace_back(new Tag[kPerPage * log_.entry_size_]);
      Tag* added = entry(size_++);
      *added = tag, last_position_ = tag.position;
      std::memcpy(added + 1, row, log_.width * sizeof(float));
    }

    RowLog& log_;
    const int64_t key_;
    std::vector<std::unique_ptr<Tag[]>> pages_;  // so that no step has to copy a whole record
    size_t size_ = 0;
    int64_t last_position_ = 0;
  };

  explicit RowLog(size_t width)
      : width(width), entry_size_(1 + (width * sizeof(float) + sizeof(Tag) - 1) / sizeof(Tag)) {}

  // Each row comes with its request's key and its position, however an engine counts. With no
  // `tokens` to tell them apart, a row takes back those at its position and beyond: rejected
  // drafts.
  void add(int64_t count, const float* rows, const int64_t* keys, const int64_t* positions,
           const int64_t* tokens) {
    for (int64_t i = 0; i < count; ++i) {
      const auto found = open_.find(keys[i]);
      if (found == open_.end()) continue;
      found->second->add({positions[i], tokens ? tokens[i] : kAnyToken}, rows + i * width);
    }
  }

  const size_t width;  // floats in a row

 private:
  static constexpr int64_t kAnyToken = INT64_MIN;
  const size_t entry_size_;  // in tags
  std::unordered_map<int64_t, Request*> open_;
};

}  // namespace ulens
