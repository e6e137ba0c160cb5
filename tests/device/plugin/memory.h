// Memory and copies. The memory is the CPU's, and starts filled with 0xA5.
#pragma once

#include <climits>
#include <cstring>

#include "streams.h"

// What a copy to the CPU costs. By default, a background copy outlasts the next training step.
std::atomic<long> background_latency{20 * kLag}, bytes_per_second{LONG_MAX};
// Background copies stand still once they have used up this allowance. After kPatience they give up, and go on.
std::atomic<long> allowance{LONG_MAX};
constexpr auto kPatience = std::chrono::seconds(20);
// The bytes that have been copied to the CPU while the caller waited, and in the background.
std::atomic<long> blocking_bytes{0}, background_bytes{0};

void CopyToCpu(void* to, const void* from, size_t size, std::atomic<long>& counter) {
  Sleep(1e6 * size / bytes_per_second);
  memmove(to, from, size);
  counter += size;
}

void CopyInBackground(void* to, const void* from, long size) {
  auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (allowance < size) {
    if (std::chrono::steady_clock::now() > deadline) allowance = LONG_MAX;
    Sleep(kLag);
  }
  allowance -= size;
  CopyToCpu(to, from, size, background_bytes);
}

void SetUpMemory(C_DeviceInterface* api) {
  api->device_memory_allocate = api->host_memory_allocate = [](C_Device, void** out, size_t size) {
    if (posix_memalign(out, 256, size)) return C_FAILED;
    return memset(*out, 0xA5, size), C_SUCCESS;
  };
  api->device_memory_deallocate = api->host_memory_deallocate = [](C_Device, void* memory, size_t) {
    return free(memory), C_SUCCESS;
  };
  api->memory_copy_h2d = api->memory_copy_d2d = [](C_Device, void* to, const void* from, size_t size) {
    return memmove(to, from, size), C_SUCCESS;
  };
  api->memory_copy_d2h = [](C_Device, void* to, const void* from, size_t size) {
    return CopyToCpu(to, from, size, blocking_bytes), C_SUCCESS;
  };
  api->async_memory_copy_d2d = [](C_Device, C_Stream s, void* to, const void* from, size_t size) {
    return On(s, [=] { memmove(to, from, size); }, kLag), C_SUCCESS;
  };
  api->async_memory_copy_d2h = [](C_Device, C_Stream s, void* to, const void* from, size_t size) {
    if (!s || reinterpret_cast<Stream*>(s)->Computes()) return CopyToCpu(to, from, size, blocking_bytes), C_SUCCESS;
    return On(s, [=] { CopyInBackground(to, from, size); }, background_latency), C_SUCCESS;
  };
  // As CUDA does with pageable memory, this takes the CPU's bytes before it returns.
  api->async_memory_copy_h2d = [](C_Device, C_Stream s, void* to, const void* from, size_t size) {
    auto* begin = static_cast<const char*>(from);
    return On(s, [=, taken = Bytes(begin, begin + size)] { memcpy(to, taken.data(), size); }, kLag), C_SUCCESS;
  };
  api->device_memory_stats = [](C_Device, size_t* total, size_t* left) {
    return *total = *left = size_t{4} << 30, C_SUCCESS;
  };
  api->device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
}
