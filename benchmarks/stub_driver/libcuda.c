// As much of NVIDIA's driver as Triton's launcher calls. It passes for an H100, and runs nothing.

static int handle;  // Its address stands for every context, module and function.

int cuCtxGetCurrent(void** context) { return *context = &handle, 0; }
int cuModuleLoadData(void** module, const void* image) { return *module = &handle, 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return *function = &handle, 0;
}
int cuDeviceGet(int* device, int number) { return *device = number, 0; }

// The one attribute that matters is the shared memory that a block may ask for.
int cuDeviceGetAttribute(int* value, int attribute, int device) { return *value = 227 << 10, 0; }

// Attribute 0 is the most threads in a block.
int cuFuncGetAttribute(int* value, int attribute, void* function) {
  return *value = attribute == 0 ? 1024 : 0, 0;
}

long launches;
int cuLaunchKernelEx() { return ++launches, 0; }

#define SUCCEEDS(name) \
  int name() { return 0; }
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttribute)
