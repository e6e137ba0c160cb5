// The test device: a custom device for Paddle, four of which run on the CPU. tests/kit/devices.py builds and steers it.
// With PADDLE_2 it has no kernels, which is enough for collectives.
#include "collectives.h"
#include "memory.h"
#include "streams.h"
#ifndef PADDLE_2
#include "kernels.h"
#endif

extern "C" {
void set_copy_cost(long latency, long speed) { background_latency = latency, bytes_per_second = speed; }
void set_allowance(long bytes) { allowance = bytes; }
long count_blocking_bytes() { return blocking_bytes; }
long count_background_bytes() { return background_bytes; }
long count_stray_queries() { return stray_queries; }
}

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  // Paddle and the Trainers know only some names, and have the fewest special cases for this one.
  static char name[] = "mlu", version[] = "test";
  params->device_type = name;
  params->sub_device_type = version;
  C_DeviceInterface* api = params->interface;
  api->init_device = api->deinit_device = [](C_Device) { return C_SUCCESS; };
  api->set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  api->get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  api->get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  api->get_device_list = [](size_t* devices) {
    for (int device = 0; device < kDevices; ++device) devices[device] = device;
    return C_SUCCESS;
  };
  SetUpStreams(api);
  SetUpMemory(api);
  SetUpCollectives(api);
#ifndef PADDLE_2
  api->is_float16_supported = api->is_bfloat16_supported = [](C_Device, bool* yes) { return *yes = true, C_SUCCESS; };
  LendCpuKernels(name);
#endif
}
