// Finds the best choice of schemes that fits a size and that some loaders take.
#pragma once

#include <optional>
#include <vector>

#include "client/checkpoint/fit/menu.h"

namespace quantd {

class Search {
 public:
  struct Found {
    Draft draft;
    // Its bytes are exactly those of the files.
    Cost cost;
  };

  // Each of `loaders` must take the output. Unless the target says whom it is for, no other may
  // take wrong weights from it. The first two arguments must outlive this.
  Search(const Drafts& drafts, const Menu& menu, std::vector<Loader> loaders,
         int64_t max_file_bytes);

  // Each is absent if there is none.
  absl::StatusOr<std::optional<Found>> BestIn(int64_t bytes);
  absl::StatusOr<std::optional<Found>> Smallest();
  // What BestIn would give, if no loader objected to it.
  double LeastErrorIn(int64_t bytes) const;
  // A loader's, as a sentence. Empty if there was none.
  const std::string& first_objection() const { return first_objection_; }

 private:
  // The choices within a palette.
  struct Family {
    std::vector<std::vector<Menu::Option>> lists;
    Frontier frontier;
  };
  struct Point {
    Cost cost;
    size_t palette, index;
  };

  std::vector<Fault> ObjectionsTo(const Draft& draft);
  void Solve();
  std::vector<Pick> PicksAt(const Point& point) const;
  // Absent if a loader objects. The points are then made again, without that one.
  absl::StatusOr<std::optional<Found>> Try(Point point);

  const Drafts& drafts_;
  const Menu& menu_;
  const std::vector<Loader> loaders_;
  const int64_t max_file_bytes_;
  Bans bans_;
  std::vector<Palette> palettes_;
  std::map<size_t, Family> families_;
  // Of all the families, with ever more bytes.
  std::vector<Point> points_;
  std::string first_objection_;
};

}  // namespace quantd
