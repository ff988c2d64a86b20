#include "pool.h"

#include <pthread.h>

#include <chrono>

namespace tercet {
namespace {

// How long to spin before sleeping: enough to bridge the gap between two operations, yet soon
// freeing the core for the event loop or for a thread that was descheduled in mid-task.
constexpr auto kSpin = std::chrono::microseconds(100);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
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
  // Avoids a lost wakeup: a waiter holds the mutex from its last check until it is asleep.
  { std::lock_guard lock(mutex_); }
  changed_.notify_all();
}

Pool::Pool(int threads) : ranges_(threads) {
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

bool Pool::pin([[maybe_unused]] int thread, [[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  return pthread_setaffinity_np(workers_.at(thread - 1).native_handle(), sizeof set, &set) == 0;
#else
  return false;
#endif
}

void Pool::run_traced(int tasks, const void* body, Call call) {
  auto& seconds = trace->emplace_back(tasks);
  for (int task = 0; task < tasks; ++task) {
    const auto began = std::chrono::steady_clock::now();
    call(body, task, 0);
    seconds[task] = std::chrono::duration<float>(std::chrono::steady_clock::now() - began).count();
  }
}

void Pool::run(int tasks, const void* body, Call call) {
  if (trace) return run_traced(tasks, body, call);
  if (tasks <= 1 || workers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_ = tasks;
  for (uint64_t owner = 0, owners = ranges_.size(); owner < owners; ++owner)
    ranges_[owner].range = tasks * owner / owners | tasks * (owner + 1) / owners << 32;
  ++jobs_started_;
  started_.notify();
  take_tasks(0);
  finished_.wait_until([this] { return unfinished_ == 0; });
}

void Pool::work(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    started_.wait_until([&] { return jobs_started_ != seen || stopping_; });
    seen = jobs_started_;
    take_tasks(thread);
  }
}

void Pool::take_tasks(int thread) {
  // A job cannot end while one of its tasks is unfinished, so `body_` is valid after a take().
  int done = 0;
  for (int i = 0; i < threads(); ++i) {
    auto& range = ranges_[(thread + i) % threads()].range;
    for (int task; (task = take(range, i == 0)) >= 0; ++done) call_(body_, task, thread);
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.notify();
}

}  // namespace tercet
