// A thread pool for work that comes in many short bursts.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tercet {

// The pool shares its cores with an event loop. So a burst waits for its pieces, never for its
// threads: one that has been descheduled holds up at most the piece in its hands.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(lanes_.size()); }

  // Calls body(piece, thread) for each piece, here and on the workers. It must not throw.
  template <class Body>
  void for_each(int pieces, const Body& body) {
    run(pieces, &body, [](const void* erased, int piece, int thread) {
      (*static_cast<const Body*>(erased))(piece, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int piece, int thread);

  // A thread's run of pieces: the next in the low half, the end in the high half. Its owner takes
  // from the front, so that it streams through memory, and idle threads steal from the back.
  struct alignas(64) Lane {
    std::atomic<uint64_t> range{0};
  };

  // Somewhere to wait that is cheap to signal while nobody sleeps there.
  class Signal {
   public:
    template <class Condition>
    void wait_until(Condition condition);
    void notify();

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_{0};
  };

  void run(int pieces, const void* body, Call call);
  void work(int thread);
  void take_pieces(int thread);
  void stop();

  std::vector<Lane> lanes_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> bursts_{0};
  std::atomic<bool> stopping_{false};
  Signal started_, finished_;
};

}  // namespace tercet
