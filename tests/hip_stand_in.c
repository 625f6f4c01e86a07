// HIP's runtime on host memory. It includes AMD's own header, so a wrong name or signature does not compile.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) (condition) ? hipSuccess : hipErrorInvalidValue
#define STREAM ((hipStream_t)0x1234567890)

static int device;
static size_t stack = 1024;
static void *allocation, *signal_memory;

hipError_t hipInit(unsigned flags) { return REQUIRE(flags == 0); }
hipError_t hipGetLastError(void) { return hipSuccess; }
hipError_t hipDrvGetErrorString(hipError_t error, const char** text) { *text = "the stand-in refuses"; return 0; }
hipError_t hipGetDeviceCount(int* count) { *count = 2; return 0; }
hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t index) { memset(uuid, 'a' + index, sizeof *uuid); return 0; }
hipError_t hipGetDevice(int* index) { *index = device; return 0; }
hipError_t hipSetDevice(int index) { device = index; return 0; }
hipError_t hipDeviceSynchronize(void) { return 0; }
hipError_t hipDeviceGetLimit(size_t* value, enum hipLimit_t limit) { *value = stack; return REQUIRE(limit == hipLimitStackSize); }
hipError_t hipDeviceSetLimit(enum hipLimit_t limit, size_t value) { stack = value; return REQUIRE(limit == hipLimitStackSize); }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { *free = (size_t)(1 + device) << 33; *total = 1UL << 40; return 0; }
hipError_t hipMalloc(void** at, size_t size) { return (*at = allocation = malloc(size)) ? 0 : hipErrorOutOfMemory; }
hipError_t hipFree(void* at) { free(at); return 0; }
hipError_t hipHostMalloc(void** at, size_t size, unsigned flags) {
  *at = malloc(size);
  return REQUIRE(flags == (hipHostMallocPortable | hipHostMallocMapped));
}
hipError_t hipHostFree(void* at) { free(at); return REQUIRE(at != signal_memory); }
hipError_t hipExtMallocWithFlags(void** at, size_t size, unsigned flags) {
  *at = signal_memory = malloc(size);
  return REQUIRE(size == 8 && flags == hipMallocSignalMemory);
}
hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind kind, hipStream_t stream) {
  memcpy(to, from, size);
  return REQUIRE(kind == hipMemcpyDefault && stream == STREAM);
}
hipError_t hipMemsetD8Async(hipDeviceptr_t at, unsigned char byte, size_t size, hipStream_t stream) {
  memset(at, byte, size);
  return REQUIRE(stream == STREAM);
}
hipError_t hipMemGetAddressRange(hipDeviceptr_t* base, size_t* size, hipDeviceptr_t at) { *base = allocation; *size = 0; return 0; }
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* at) { memcpy(handle->reserved + 56, &at, 8); return 0; }
hipError_t hipIpcOpenMemHandle(void** at, hipIpcMemHandle_t handle, unsigned flags) {
  memcpy(at, handle.reserved + 56, 8);
  return REQUIRE(flags == hipIpcMemLazyEnablePeerAccess);
}
hipError_t hipIpcCloseMemHandle(void* at) { return REQUIRE(at == allocation); }
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  *stream = STREAM;
  return REQUIRE(flags == hipStreamNonBlocking);
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return REQUIRE(*mode == hipStreamCaptureModeRelaxed);
}
hipError_t hipStreamSynchronize(hipStream_t stream) { return REQUIRE(stream == STREAM); }
hipError_t hipStreamQuery(hipStream_t stream) { return stream == STREAM ? hipErrorNotReady : hipSuccess; }
hipError_t hipStreamWaitValue32(hipStream_t stream, void* at, uint32_t value, unsigned flags, uint32_t mask) {
  return REQUIRE(stream == STREAM && at == signal_memory && value == 7 && flags == hipStreamWaitValueGte && !~mask);
}
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) { *event = calloc(1, 4); return REQUIRE(flags == hipEventDefault); }
hipError_t hipEventDestroy(hipEvent_t event) { free(event); return 0; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  static float clock;
  *(float*)event = clock += 0.25;
  return REQUIRE(stream == STREAM);
}
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t end) { *ms = *(float*)end - *(float*)start; return 0; }
hipError_t hipModuleUnload(hipModule_t module) { return REQUIRE(module); }
