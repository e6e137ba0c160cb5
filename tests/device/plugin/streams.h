// Streams and events. A device's first stream computes, at once. Every other stream has a thread, and runs its work
// late, so whoever forgets to wait sees stale bytes.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

using Bytes = std::vector<char>;
constexpr int kDevices = 4;
constexpr long kLag = 500;  // microseconds

// As under CUDA, a new thread is on device 0.
thread_local int current_device = 0;
// Counts the events that were asked from a thread on another device. Under CUDA, that takes memory on device 0.
std::atomic<long> stray_queries{0};

void Sleep(long microseconds) { std::this_thread::sleep_for(std::chrono::microseconds(microseconds)); }

class Stream {
 public:
  explicit Stream(bool computes) : computes_(computes) {
    if (!computes) std::thread([this] { Serve(); }).detach();
  }
  void Run(std::function<void()> work, long lag = 0) {
    if (computes_) return work();
    std::lock_guard<std::mutex> hold(mutex_);
    queue_.push_back([=] { Sleep(lag), work(); });
    ++pending_;
    wake_.notify_one();
  }
  bool Computes() const { return computes_; }
  bool Idle() const { return pending_ == 0; }
  void Drain() const {
    while (!Idle()) Sleep(50);
  }

 private:
  void Serve() {
    for (;;) {
      std::unique_lock<std::mutex> hold(mutex_);
      wake_.wait(hold, [this] { return !queue_.empty(); });
      auto work = std::move(queue_.front());
      queue_.pop_front();
      hold.unlock();
      work();
      --pending_;
    }
  }
  const bool computes_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> queue_;
  std::atomic<int> pending_{0};
};

// Streams are never freed, since their threads outlive Paddle's destructors.
std::mutex streams_mutex;
auto* const streams = new std::vector<Stream*>[kDevices];
void On(C_Stream stream, std::function<void()> work, long lag = 0) {
  stream ? reinterpret_cast<Stream*>(stream)->Run(work, lag) : work();
}

// An event stands for its last recording.
using Flag = std::shared_ptr<std::atomic<bool>>;
Flag& FlagOf(C_Event event) { return *reinterpret_cast<Flag*>(event); }
void Await(const Flag& flag) {
  while (!*flag) Sleep(50);
}

void SetUpStreams(C_DeviceInterface* api) {
  api->create_stream = [](C_Device device, C_Stream* out) {
    std::lock_guard<std::mutex> hold(streams_mutex);
    auto& own = streams[device->id];
    own.push_back(new Stream(own.empty()));
    *out = reinterpret_cast<C_Stream>(own.back());
    return C_SUCCESS;
  };
  api->destroy_stream = [](C_Device, C_Stream) { return C_SUCCESS; };
  api->query_stream = [](C_Device, C_Stream s) { return reinterpret_cast<Stream*>(s)->Idle() ? C_SUCCESS : C_FAILED; };
  api->synchronize_stream = [](C_Device, C_Stream s) {
    if (s) reinterpret_cast<Stream*>(s)->Drain();
    return C_SUCCESS;
  };
  api->synchronize_device = [](C_Device device) {
    std::lock_guard<std::mutex> hold(streams_mutex);
    for (auto* stream : streams[device->id]) stream->Drain();
    return C_SUCCESS;
  };
  api->stream_add_callback = [](C_Device device, C_Stream s, C_Callback callback, void* data) {
    On(s, [=, own = *device]() mutable {
      C_Status status = C_SUCCESS;
      callback(&own, s, data, &status);
    });
    return C_SUCCESS;
  };
  api->create_event = [](C_Device, C_Event* out) {
    *out = reinterpret_cast<C_Event>(new Flag(std::make_shared<std::atomic<bool>>(true)));
    return C_SUCCESS;
  };
  api->destroy_event = [](C_Device, C_Event e) { return delete &FlagOf(e), C_SUCCESS; };
  api->record_event = [](C_Device, C_Stream s, C_Event e) {
    On(s, [flag = FlagOf(e) = std::make_shared<std::atomic<bool>>(false)] { *flag = true; });
    return C_SUCCESS;
  };
  api->query_event = [](C_Device device, C_Event e) {
    stray_queries += device->id != current_device;
    return *FlagOf(e) ? C_SUCCESS : C_FAILED;
  };
  api->synchronize_event = [](C_Device, C_Event e) { return Await(FlagOf(e)), C_SUCCESS; };
  api->stream_wait_event = [](C_Device, C_Stream s, C_Event e) {
    return On(s, [flag = FlagOf(e)] { Await(flag); }), C_SUCCESS;
  };
}
