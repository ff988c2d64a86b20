#include "pool.h"

#include <chrono>

namespace tercet {
namespace {

// Long enough to bridge the gap between two operations, and short enough that a core is soon given
// up to the event loop, or to a thread that was descheduled with a piece in its hands.
constexpr auto kSpin = std::chrono::microseconds(100);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

// Returns -1 if the range is empty.
int take(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load();
  while (true) {
    const uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next == end) return -1;
    if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t(1) << 32)))
      return from_front ? next : end - 1;
  }
}

}  // namespace

template <class Condition>
void Pool::Signal::wait_until(Condition condition) {
  const auto give_up = std::chrono::steady_clock::now() + kSpin;
  while (!condition()) {
    relax();
    if (std::chrono::steady_clock::now() < give_up) continue;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, condition);
    --sleepers_;
  }
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last look at the condition until it sleeps.
  { std::lock_guard lock(mutex_); }
  changed_.notify_all();
}

Pool::Pool(int threads) : lanes_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread)
      workers_.emplace_back(&Pool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  started_.notify();
  for (auto& worker : workers_) worker.join();
}

void Pool::run(int pieces, const void* body, Call call) {
  if (pieces <= 1 || workers_.empty()) {
    for (int piece = 0; piece < pieces; ++piece) call(body, piece, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_ = pieces;
  for (uint64_t lane = 0, lanes = lanes_.size(); lane < lanes; ++lane)
    lanes_[lane].range = pieces * lane / lanes | pieces * (lane + 1) / lanes << 32;
  ++bursts_;
  started_.notify();
  take_pieces(0);
  finished_.wait_until([this] { return unfinished_ == 0; });
}

void Pool::work(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    started_.wait_until([&] { return bursts_ != seen || stopping_; });
    seen = bursts_;
    take_pieces(thread);
  }
}

void Pool::take_pieces(int thread) {
  // A burst cannot end while one of its pieces is held, so `body_` is safe to read after a take.
  int done = 0;
  for (int i = 0; i < threads(); ++i) {
    auto& range = lanes_[(thread + i) % threads()].range;
    for (int piece; (piece = take(range, i == 0)) >= 0; ++done) call_(body_, piece, thread);
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

}  // namespace tercet
