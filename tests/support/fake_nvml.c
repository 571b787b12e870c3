/* A stand-in for libnvidia-ml.so.1, enough for the real pynvml.
 *
 * Every answer comes from the file named by FAKE_NVML_STATE, which is mapped, so a test's changes
 * show at once. fake_gpu.py declares the same layout. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MAX_GPUS = 16, MAX_HOLDS = 256, TEXT = 96 };
enum { COMPUTE, GRAPHICS, MPS_CLIENT };
enum {
    OK = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
};
#define MIB(n) ((uint64_t)(n) << 20)

typedef struct {
    char uuid[TEXT], name[TEXT];
    int64_t capacity_mib, reserved_mib, base_mib, utilization_percent, power_milliwatts, mig;
    int64_t memory_error, power_error, utilization_error, processes_error, blocked_until_ns;
    int64_t memory_delay_ms, power_delay_ms, processes_delay_ms, memory_reads;
} Gpu;
typedef struct { int64_t pid, gpu, mib, list; } Hold;
typedef struct {
    char driver_version[TEXT];
    int64_t gpu_count, cuda_version, init_error;
    Gpu gpus[MAX_GPUS];
    Hold holds[MAX_HOLDS];
} State;

typedef struct { uint64_t total, free, used; } Memory;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } MemoryV2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } Process;
typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} Pci;

static State *state;
static int users;

/* A handle is the index plus one, so that it stays valid when the file is mapped anew. */
typedef uintptr_t Handle;
#define INITIALIZED() if (!users) return UNINITIALIZED
#define DEVICE(handle) \
    INITIALIZED(); \
    if (handle < 1 || handle > (Handle)state->gpu_count) return INVALID_ARGUMENT; \
    Gpu *gpu __attribute__((unused)) = &state->gpus[handle - 1]

/* A zombie holds no memory: the driver frees it at exit, before anyone waits. */
static int lives(int64_t pid) {
    if (pid <= 0 || (kill(pid, 0) && errno == ESRCH)) return 0;
    char text[128];
    snprintf(text, sizeof text, "/proc/%d/stat", (int)pid);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0) return 0;
    ssize_t size = read(file, text, sizeof text - 3);
    close(file);
    char *name_end = size > 0 ? memrchr(text, ')', size) : NULL;
    return name_end && name_end[2] != 'Z' && name_end[2] != 'X';
}

static int holds(Hold hold, Handle handle) {
    return (Handle)hold.gpu == handle - 1 && lives(hold.pid);
}

/* A block holds up every query; a delay only its own kind. Either can be lifted meanwhile. */
static void wait_for(volatile Gpu *gpu, volatile int64_t *delay_ms) {
    for (int64_t start = 0; gpu->blocked_until_ns || *delay_ms; usleep(2000)) {
        struct timespec time;
        clock_gettime(CLOCK_MONOTONIC, &time);
        int64_t now = time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
        if (!start) start = now;
        if (now >= gpu->blocked_until_ns && now >= start + *delay_ms * 1000000) break;
    }
}

static int read_memory(Handle handle, Memory *memory) {
    DEVICE(handle);
    wait_for(gpu, &gpu->memory_delay_ms);
    __atomic_add_fetch(&gpu->memory_reads, 1, __ATOMIC_SEQ_CST);
    if (gpu->memory_error) return gpu->memory_error;
    int64_t used = gpu->reserved_mib + gpu->base_mib;
    for (int i = 0; i < MAX_HOLDS; i++)
        if (holds(state->holds[i], handle)) used += state->holds[i].mib;
    if (used > gpu->capacity_mib) used = gpu->capacity_mib;
    *memory = (Memory){MIB(gpu->capacity_mib), MIB(gpu->capacity_mib - used), MIB(used)};
    return OK;
}

static int copy_text(char *to, unsigned size, const char *from) {
    return (unsigned)snprintf(to, size, "%s", from) < size ? OK : INSUFFICIENT_SIZE;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    const char *path = getenv("FAKE_NVML_STATE");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0) return DRIVER_NOT_LOADED;
    int placement = MAP_SHARED | (state ? MAP_FIXED : 0);
    State *mapped = mmap(state, sizeof(State), PROT_READ | PROT_WRITE, placement, file, 0);
    close(file);
    if (mapped == MAP_FAILED) return DRIVER_NOT_LOADED;
    state = mapped;
    if (state->init_error) return state->init_error;
    users++;
    return OK;
}

int nvmlInit_v2(void) { return nvmlInitWithFlags(0); }

int nvmlShutdown(void) {
    INITIALIZED();
    users--;
    return OK;
}

const char *nvmlErrorString(int code) {
    (void)code;
    return "Error from the stand-in NVML";
}

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    INITIALIZED();
    return copy_text(version, size, state->driver_version);
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    INITIALIZED();
    *version = state->cuda_version;
    return OK;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    return nvmlSystemGetCudaDriverVersion(version);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    INITIALIZED();
    *count = state->gpu_count;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle *handle) {
    INITIALIZED();
    if (index >= state->gpu_count) return INVALID_ARGUMENT;
    *handle = index + 1;
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *handle) {
    INITIALIZED();
    for (int i = 0; i < state->gpu_count; i++)
        if (!strcmp(uuid, state->gpus[i].uuid)) return nvmlDeviceGetHandleByIndex_v2(i, handle);
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(Handle handle, char *uuid, unsigned size) {
    DEVICE(handle);
    return copy_text(uuid, size, gpu->uuid);
}

int nvmlDeviceGetName(Handle handle, char *name, unsigned size) {
    DEVICE(handle);
    return copy_text(name, size, gpu->name);
}

int nvmlDeviceGetIndex(Handle handle, unsigned *index) {
    DEVICE(handle);
    *index = handle - 1;
    return OK;
}

int nvmlDeviceGetMinorNumber(Handle handle, unsigned *minor) {
    return nvmlDeviceGetIndex(handle, minor);
}

int nvmlDeviceGetPciInfo_v3(Handle handle, Pci *pci) {
    DEVICE(handle);
    *pci = (Pci){.bus = (handle * 8) & 0xFF, .device_id = 0x20B010DE};
    snprintf(pci->legacy_bus_id, sizeof pci->legacy_bus_id, "0000:%02X:00.0", pci->bus);
    snprintf(pci->bus_id, sizeof pci->bus_id, "00000000:%02X:00.0", pci->bus);
    return OK;
}

int nvmlDeviceGetPciInfo_v2(Handle handle, Pci *pci) { return nvmlDeviceGetPciInfo_v3(handle, pci); }

int nvmlDeviceGetMigMode(Handle handle, unsigned *current, unsigned *pending) {
    DEVICE(handle);
    *current = *pending = gpu->mig;
    return OK;
}

/* Version 1 counts the driver's reserve as used; version 2 shows it apart. */
int nvmlDeviceGetMemoryInfo(Handle handle, Memory *memory) { return read_memory(handle, memory); }

int nvmlDeviceGetMemoryInfo_v2(Handle handle, MemoryV2 *memory) {
    Memory v1;
    int error = read_memory(handle, &v1);
    if (error) return error;
    uint64_t reserved = MIB(state->gpus[handle - 1].reserved_mib);
    *memory = (MemoryV2){memory->version, v1.total, reserved, v1.free, v1.used - reserved};
    return OK;
}

int nvmlDeviceGetPowerUsage(Handle handle, unsigned *milliwatts) {
    DEVICE(handle);
    wait_for(gpu, &gpu->power_delay_ms);
    *milliwatts = gpu->power_milliwatts;
    return gpu->power_error;
}

int nvmlDeviceGetUtilizationRates(Handle handle, Utilization *rates) {
    DEVICE(handle);
    *rates = (Utilization){gpu->utilization_percent, 0};
    return gpu->utilization_error;
}

static int list_processes(int list, Handle handle, unsigned *count, Process *processes) {
    DEVICE(handle);
    wait_for(gpu, &gpu->processes_delay_ms);
    if (gpu->processes_error) return gpu->processes_error;
    unsigned room = *count;
    *count = 0;
    for (int i = 0; i < MAX_HOLDS; i++) {
        Hold hold = state->holds[i];
        if (hold.list != list || !holds(hold, handle)) continue;
        if (*count < room) processes[*count] = (Process){hold.pid, MIB(hold.mib), ~0u, ~0u};
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned *count, Process *processes) {
    return list_processes(COMPUTE, handle, count, processes);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Handle handle, unsigned *count, Process *processes) {
    return list_processes(GRAPHICS, handle, count, processes);
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(Handle handle, unsigned *count, Process *processes) {
    return list_processes(MPS_CLIENT, handle, count, processes);
}

int nvmlDeviceGetComputeRunningProcesses_v2(Handle handle, unsigned *count, Process *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(handle, count, processes);
}
