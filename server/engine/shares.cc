#include "server/engine/shares.h"

#include <algorithm>

namespace quantd {
namespace {

// A client that pauses for less than this is still there.
constexpr std::chrono::milliseconds kQuietTime(100);
// The most that a client can make up for the time in which it asked for nothing.
constexpr double kCreditSeconds = 0.05;
// With each launch, a kernel's best pace is forgotten by this much.
constexpr double kForgetting = 1.002;

}  // namespace

void Paces::Learn(const Kernel& kernel, int64_t bytes, double seconds) {
  if (bytes <= 0 || seconds <= 0) return;
  const double seen = seconds / static_cast<double>(bytes);
  const auto found = std::ranges::find(paces_, kernel, &Pace::kernel);
  if (found == paces_.end()) return paces_.push_back({kernel, seen});
  found->seconds_per_byte = std::min(found->seconds_per_byte * kForgetting, seen);
}

double Paces::SecondsFor(const Kernel& kernel, int64_t bytes) const {
  const auto found = std::ranges::find(paces_, kernel, &Pace::kernel);
  return found == paces_.end() ? 0 : found->seconds_per_byte * static_cast<double>(bytes);
}

Shares::Account& Shares::Arrive(const std::string& client, int items, Clock::time_point now) {
  const auto [place, fresh] = accounts_.try_emplace(client);
  Account& account = place->second;
  account.used = fresh ? front_ : std::max(account.used, front_ - kCreditSeconds);
  if (account.items == 0) ++with_items_;
  account.items += items;
  account.last_seen = now;
  return account;
}

void Shares::Start(Account& account, double foreseen) {
  front_ = std::max(front_, account.used);
  account.used += foreseen;
  account.running += foreseen;
  ++account.running_items;
}

void Shares::End(Account& account, double foreseen, double taken, Clock::time_point now) {
  account.used += taken - foreseen;
  account.running = --account.running_items == 0 ? 0 : account.running - foreseen;
  // Without this, clients that keep arriving at the front would pass one that is ahead for ever.
  front_ += taken / with_items_;
  if (--account.items == 0) --with_items_;
  account.last_seen = now;
}

bool Shares::IsShared(Clock::time_point now) {
  std::erase_if(accounts_, [&](const auto& entry) {
    return entry.second.items == 0 && now - entry.second.last_seen > kQuietTime;
  });
  return accounts_.size() > 1;
}

bool Shares::MayStart(const Account& account) const {
  bool ahead = false;
  double owed = 0;
  for (const auto& [client, other] : accounts_) {
    if (other.used >= account.used) continue;
    ahead = true;
    owed += other.running + other.ready;
  }
  // One item runs while the next is made ready.
  const bool enough = account.running_items >= 2 && account.running >= 2 * kTurnSeconds;
  return !ahead || (owed < kTurnSeconds && !enough);
}

}  // namespace quantd
