// A work-stealing thread pool for many short parallel-for jobs.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace tercet {

// The pool shares its cores with an event loop, so a job waits for its tasks, not for every thread:
// a descheduled thread delays at most the one task that it has taken.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(ranges_.size()); }

  // Keeps a worker, counted from 1, on these CPUs. False if the system will not.
  bool pin(int thread, const std::vector<int>& cpus);

  // While `trace` is set, jobs run on the calling thread, and each adds its tasks' seconds to it.
  // That shows how a step would divide among more cores than the machine has.
  std::optional<std::vector<std::vector<float>>> trace;

  // Calls body(task, thread) for each task, on this thread and the workers. `body` must not throw.
  template <class Body>
  void for_each(int tasks, const Body& body) {
    run(tasks, &body, [](const void* erased, int task, int thread) {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  // One thread's tasks: the next index in the low 32 bits, the end in the high. The owner takes
  // from the front, so that it reads memory in order, and idle threads steal from the back.
  struct alignas(64) TaskRange {
    std::atomic<uint64_t> range{0};
  };

  // A condition variable that spins before it sleeps, and is cheap to notify if nobody is asleep.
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

  void run(int tasks, const void* body, Call call);
  void run_traced(int tasks, const void* body, Call call);
  void work(int thread);
  void take_tasks(int thread);
  void stop();

  std::vector<TaskRange> ranges_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<int> unfinished_{0};
  alignas(64) std::atomic<uint64_t> jobs_started_{0};
  std::atomic<bool> stopping_{false};
  Signal started_, finished_;
};

}  // namespace tercet
