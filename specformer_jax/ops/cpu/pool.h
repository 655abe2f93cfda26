// A parallel loop for jobs of a few microseconds.
//
// OpenMP keeps a team for each calling thread, and XLA calls from several, so its teams would
// fight for the cores. Here there is one team, and the caller never waits for a worker to wake.
#pragma once
#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "vector.h"

class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int id = 1; id < threads; ++id) std::thread([this, id] { serve(id); }).detach();
  }

  int64_t size() const { return shares_.size(); }

  // For the loops within an item of another.
  static Pool& alone() {
    thread_local Pool pool(1);
    return pool;
  }

  // Calls body(0) ... body(count - 1). Each thread starts on a contiguous share.
  template <typename Body>
  void for_each(int64_t count, const Body& body) {
    run({&body, [](const void* f, int64_t i) { (*static_cast<const Body*>(f))(i); }}, count);
  }

  // The memory that a later loop will probably share out. A wrong guess, or freed memory, does no harm.
  void expect(const void* start, int64_t bytes) {
    next_bytes_.store(bytes, std::memory_order_relaxed);
    next_.store(static_cast<const char*>(start), std::memory_order_relaxed);
  }

  // Calls body(begin, end) once for each thread's share.
  template <typename Body>
  void for_each_share(int64_t count, const Body& body) {
    const int64_t shares = std::min(size(), count);
    for_each(shares, [&](int64_t i) { body(count * i / shares, count * (i + 1) / shares); });
  }

  // Shares rows of `size` values out in stretches long enough to be worth another thread.
  template <typename Body>
  void for_each_row(int64_t rows, int64_t size, const Body& body) {
    const int64_t stretch = ceil_div(8192, size);
    for_each(ceil_div(rows, stretch), [&](int64_t i) {
      for (int64_t row = i * stretch; row < std::min(rows, (i + 1) * stretch); ++row) body(row);
    });
  }

 private:
  struct Job {
    const void* body;
    void (*call)(const void*, int64_t);
  };
  // Its owner takes items from the front. Others help from the back, so as not to break its stream.
  struct alignas(128) Share {
    std::atomic<int64_t> left{0}, back{0};
    int64_t front = 0;

    void assign(int64_t begin, int64_t end) {
      front = begin;
      back.store(end, std::memory_order_relaxed);
      left.store(end - begin, std::memory_order_relaxed);
    }
    bool claim() { return left.fetch_sub(1, std::memory_order_relaxed) > 0; }
  };
  // Longer than the gaps within a run, since a virtual core can take milliseconds to wake.
  static constexpr std::chrono::milliseconds kSpinBeforeSleep{20};

  static constexpr int64_t kReadAheadBytes = 512 << 10;  // It must stay in L2.

  static void relax(int spins) {
    if (spins % 64 == 63) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  // One copy for all loops, since a first start waits for the compiler.
  [[gnu::noinline]] void run(const Job& job, int64_t count) {
    std::unique_lock<std::mutex> sole_caller(calling_, std::defer_lock);
    const int64_t threads = size();
    if (count < 2 || threads < 2 || !sole_caller.try_lock()) {
      for (int64_t i = 0; i < count; ++i) job.call(job.body, i);
      return;
    }
    for (int64_t id = 0; id < threads; ++id) shares_[id].assign(count * id / threads, count * (id + 1) / threads);
    job_ = &job;
    ++round_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleeping_);
      wake_.notify_all();
    }
    work(job, 0);
    job_ = nullptr;
    for (int spins = 0; working_ > 0; ++spins) relax(spins);
  }

  void work(const Job& job, size_t id) {
    for (Share& own = shares_[id]; own.claim();) job.call(job.body, own.front++);
    for (size_t turn = 1; turn < shares_.size(); ++turn) {
      Share& other = shares_[(id + turn) % shares_.size()];
      while (other.claim()) job.call(job.body, other.back.fetch_sub(1, std::memory_order_relaxed) - 1);
    }
  }

  // Until there is work, the memory would stand idle too.
  void read_ahead(uint64_t seen, int id, const char*& start, int64_t& done) {
    if (const char* next = next_.load(std::memory_order_relaxed); next != start) start = next, done = 0;
    const int64_t share = next_bytes_.load(std::memory_order_relaxed) / size();
    for (; done < std::min(share, kReadAheadBytes) && round_ == seen; done += 1024) {
      for (int byte = 0; byte < 1024; byte += 64) __builtin_prefetch(start + id * share + done + byte, 0, 2);
    }
  }

  void await_round_after(uint64_t seen) {
    const auto bedtime = std::chrono::steady_clock::now() + kSpinBeforeSleep;
    for (int spins = 0; round_ == seen; ++spins) {
      relax(spins);
      if (spins % 64 == 63 && std::chrono::steady_clock::now() > bedtime) {
        std::unique_lock<std::mutex> lock(sleeping_);
        ++sleepers_;
        wake_.wait(lock, [&] { return round_ != seen; });
        --sleepers_;
      }
    }
  }

  void serve(int id) {
    const char* ahead = nullptr;
    int64_t bytes_ahead = 0;
    for (uint64_t seen = 0;;) {
      read_ahead(seen, id, ahead, bytes_ahead);
      await_round_after(seen);
      seen = round_;
      ++working_;  // Before reading the job, so that its caller cannot return and free it.
      if (const Job* job = job_) work(*job, id);
      --working_;
    }
  }

  std::vector<Share> shares_;
  std::atomic<const Job*> job_{nullptr};
  std::atomic<const char*> next_{nullptr};
  std::atomic<int64_t> next_bytes_{0};
  std::atomic<uint64_t> round_{0};
  std::atomic<int> working_{0}, sleepers_{0};
  std::mutex calling_, sleeping_;
  std::condition_variable wake_;
};
