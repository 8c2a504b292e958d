#include "client/checkpoint/storage/file_range.h"

#include <algorithm>

namespace quantd {

int FileRange::underflow() {
  const int64_t bytes = std::min<int64_t>(std::ssize(buffer_), bytes_ - next_);
  if (bytes > 0) status_.Update(file_.Read(offset_ + next_, bytes, buffer_.data()));
  if (bytes == 0 || !status_.ok()) return std::char_traits<char>::eof();
  next_ += bytes;
  setg(buffer_.data(), buffer_.data(), buffer_.data() + bytes);
  return std::char_traits<char>::to_int_type(buffer_[0]);
}

std::streampos FileRange::seekoff(std::streamoff by, seekdir from, openmode which) {
  if (from == cur) by += next_ - (egptr() - gptr());
  return seekpos(from == end ? bytes_ + by : by, which);
}

std::streampos FileRange::seekpos(std::streampos to, openmode /*which*/) {
  if (to < 0 || to > bytes_) return -1;
  next_ = to;
  setg(nullptr, nullptr, nullptr);
  return to;
}

}  // namespace quantd
