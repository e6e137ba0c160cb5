// Collectives. Ranks send each other files in the folder TEST_DEVICE_MAIL.
// Paddle builds all-to-all from send and receive.
#pragma once

#include <unistd.h>

#include <fstream>
#include <random>
#include <string>
#include <utility>

#include "streams.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"

size_t Width(C_DataType type) {
  switch (type) {
    case BOOL: case UINT8: case INT8: return 1;
    case UINT16: case INT16: case FLOAT16: case BFLOAT16: return 2;
    case UINT32: case INT32: case FLOAT32: return 4;
    case COMPLEX128: return 16;
    default: return 8;
  }
}

template <class T>
void Fold(void* out, const std::vector<Bytes>& parts, size_t count, C_CCLReduceOp op) {
  for (size_t i = 0; i < count; ++i) {
    double sum = static_cast<double>(reinterpret_cast<const T*>(parts[0].data())[i]);
    for (size_t rank = 1; rank < parts.size(); ++rank) {
      double x = static_cast<double>(reinterpret_cast<const T*>(parts[rank].data())[i]);
      sum = op == MAX ? std::max(sum, x) : op == MIN ? std::min(sum, x) : op == PRODUCT ? sum * x : sum + x;
    }
    static_cast<T*>(out)[i] = static_cast<T>(op == AVG ? sum / parts.size() : sum);
  }
}

void Fold(C_DataType type, void* out, const std::vector<Bytes>& parts, size_t count, C_CCLReduceOp op) {
  switch (type) {
    case BOOL: case UINT8: return Fold<uint8_t>(out, parts, count, op);
    case INT32: return Fold<int32_t>(out, parts, count, op);
    case INT64: return Fold<int64_t>(out, parts, count, op);
    case FLOAT16: return Fold<phi::dtype::float16>(out, parts, count, op);
    case BFLOAT16: return Fold<phi::dtype::bfloat16>(out, parts, count, op);
    case FLOAT32: return Fold<float>(out, parts, count, op);
    case FLOAT64: return Fold<double>(out, parts, count, op);
    default: fprintf(stderr, "test device: cannot reduce type %d\n", type), abort();
  }
}

// Letters are numbered when they are posted, so ranks must post in the same order, as with NCCL.
struct Comm {
  std::string id;
  size_t size, rank;
  std::vector<long> sent, received;

  std::string Letter(size_t from, size_t to, long number) const {
    return std::string(getenv("TEST_DEVICE_MAIL")) + "/" + id + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" +
           std::to_string(number);
  }
  std::function<void()> Send(size_t to, const void* data, size_t bytes) {
    return [=, path = Letter(rank, to, sent[to]++)] {
      std::ofstream(path + ".part", std::ios::binary).write(static_cast<const char*>(data), bytes);
      rename((path + ".part").c_str(), path.c_str());
    };
  }
  std::function<void()> Receive(size_t from, void* data, size_t bytes) {
    return [=, path = Letter(from, rank, received[from]++)] {
      while (access(path.c_str(), F_OK)) Sleep(200);
      std::ifstream file(path, std::ios::binary | std::ios::ate);
      if (size_t came = file.tellg(); came != bytes)
        fprintf(stderr, "test device: rank %zu expected %zu bytes from %zu, got %zu\n", rank, bytes, from, came), abort();
      file.seekg(0).read(static_cast<char*>(data), bytes);
      unlink(path.c_str());
    };
  }
};
Comm& Of(C_CCLComm comm) { return *reinterpret_cast<Comm*>(comm); }
char* At(const void* data, size_t bytes) { return const_cast<char*>(static_cast<const char*>(data)) + bytes; }

// In a group, receives come after all sends.
thread_local int group_depth = 0;
thread_local std::vector<std::pair<C_Stream, std::function<void()>>> grouped;

// Each rank gets `count` elements, from `stride` * its number on, of every rank's data. Negative `root`: all do.
C_Status Reduce(void* in, void* out, size_t count, size_t stride, C_DataType type, C_CCLReduceOp op, long root, Comm& c,
                C_Stream s) {
  size_t bytes = count * Width(type);
  On(s, [] {}, kLag);
  for (size_t to = 0; to < c.size; ++to)
    if (root < 0 || size_t(root) == to) On(s, c.Send(to, At(in, to * stride * Width(type)), bytes));
  if (root >= 0 && size_t(root) != c.rank) return C_SUCCESS;
  auto parts = std::make_shared<std::vector<Bytes>>(c.size, Bytes(bytes));
  for (size_t from = 0; from < c.size; ++from) On(s, c.Receive(from, (*parts)[from].data(), bytes));
  return On(s, [=] { Fold(type, out, *parts, count, op); }), C_SUCCESS;
}

void SetUpCollectives(C_DeviceInterface* api) {
  api->xccl_get_unique_id_size = [](size_t* size) { return *size = 16, C_SUCCESS; };
  api->xccl_get_unique_id = [](C_CCLRootId* id) {
    std::random_device source;
    for (size_t i = 0; i < id->sz; ++i) static_cast<char*>(id->data)[i] = 'a' + source() % 26;
    return C_SUCCESS;
  };
  api->xccl_comm_init_rank = [](size_t size, C_CCLRootId* id, size_t rank, C_CCLComm* out) {
    std::vector<long> zeros(size);
    *out = reinterpret_cast<C_CCLComm>(new Comm{std::string(static_cast<char*>(id->data), id->sz), size, rank, zeros, zeros});
    return C_SUCCESS;
  };
  api->xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  api->xccl_all_reduce = [](void* in, void* out, size_t n, C_DataType t, C_CCLReduceOp op, C_CCLComm c, C_Stream s) {
    return Reduce(in, out, n, 0, t, op, -1, Of(c), s);
  };
  api->xccl_reduce = [](void* in, void* out, size_t n, C_DataType t, C_CCLReduceOp op, size_t root, C_CCLComm c,
                        C_Stream s) { return Reduce(in, out, n, 0, t, op, root, Of(c), s); };
  api->xccl_reduce_scatter = [](void* in, void* out, size_t n, C_DataType t, C_CCLReduceOp op, C_CCLComm c, C_Stream s) {
    return Reduce(in, out, n, n, t, op, -1, Of(c), s);
  };
  api->xccl_broadcast = [](void* data, size_t n, C_DataType t, size_t root, C_CCLComm comm, C_Stream s) {
    Comm& c = Of(comm);
    On(s, [] {}, kLag);
    if (c.rank != root) return On(s, c.Receive(root, data, n * Width(t))), C_SUCCESS;
    for (size_t to = 0; to < c.size; ++to)
      if (to != root) On(s, c.Send(to, data, n * Width(t)));
    return C_SUCCESS;
  };
  api->xccl_all_gather = [](void* in, void* out, size_t n, C_DataType t, C_CCLComm comm, C_Stream s) {
    Comm& c = Of(comm);
    size_t bytes = n * Width(t);
    On(s, [] {}, kLag);
    for (size_t to = 0; to < c.size; ++to) On(s, c.Send(to, in, bytes));
    for (size_t from = 0; from < c.size; ++from) On(s, c.Receive(from, At(out, from * bytes), bytes));
    return C_SUCCESS;
  };
  api->xccl_group_start = [] { return ++group_depth, C_SUCCESS; };
  api->xccl_group_end = [] {
    if (--group_depth == 0)
      for (auto& [stream, work] : std::exchange(grouped, {})) On(stream, work);
    return C_SUCCESS;
  };
  api->xccl_send = [](void* data, size_t n, C_DataType t, size_t to, C_CCLComm c, C_Stream s) {
    return On(s, Of(c).Send(to, data, n * Width(t)), kLag), C_SUCCESS;
  };
  api->xccl_recv = [](void* data, size_t n, C_DataType t, size_t from, C_CCLComm c, C_Stream s) {
    auto work = Of(c).Receive(from, data, n * Width(t));
    group_depth ? grouped.push_back({s, work}) : On(s, work);
    return C_SUCCESS;
  };
}
