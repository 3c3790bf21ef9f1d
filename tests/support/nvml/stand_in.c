/* A stand-in for libnvidia-ml.so.1, loaded by the real nvidia-ml-py binding.
 *
 * Its state is a file that every process maps, so a test can change it while it is being read.
 * __init__.py writes that file, and its structures mirror the first three here.
 */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_DEVICES = 16, MAX_PROCESSES = 32, TEXT_BYTES = 96, MIG_SLOTS = 7 };
enum {
    SUCCESS = 0, UNINITIALIZED = 1, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4,
    NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, DRIVER_NOT_LOADED = 9, ARGUMENT_VERSION_MISMATCH = 25,
};

typedef struct {
    uint64_t listed_pid; /* 0: left out of the lists */
    uint64_t owner_pid;  /* if set, the entry holds memory and lasts as long as this process */
    uint64_t bytes, graphics;
} Process;

typedef struct {
    char uuid[TEXT_BYTES], name[TEXT_BYTES];
    uint64_t total, reserved, used, capability_major, capability_minor;
    uint64_t mig_enabled, mig_parent; /* the parent's position plus one; 0 for a card */
    uint64_t open_error, query_error, v2_error, list_error, hung, lists_served;
    Process processes[MAX_PROCESSES];
} Device;

typedef struct {
    uint64_t init_error, count;
    Device devices[MAX_DEVICES];
} State;

typedef struct { uint64_t total, free, used; } MemoryV1;
typedef struct { unsigned version; uint64_t total, reserved, free, used; } MemoryV2;
typedef struct { unsigned pid; uint64_t used; unsigned gpu_instance, compute_instance; } ProcessInfo;

static State *state;
static int users;

static int is_current(const Process *process) {
    return !process->owner_pid || kill(process->owner_pid, 0) == 0 || errno == EPERM;
}

static uint64_t used_bytes(const Device *device) {
    uint64_t used = device->used;
    for (const Process *p = device->processes; p < device->processes + MAX_PROCESSES; p++)
        if (p->owner_pid && is_current(p)) used += p->bytes;
    return used;
}

static int begin_query(const volatile Device *device) {
    if (!users) return UNINITIALIZED;
    while (device->hung) usleep(1000);
    if (device->query_error) return device->query_error;
    return device->mig_enabled ? NO_PERMISSION : SUCCESS;
}

/* The index-th card if parent is 0, or else the index-th instance of that card. */
static Device *find_device(uint64_t parent, unsigned index) {
    for (Device *device = state->devices; device < state->devices + state->count; device++)
        if (device->mig_parent == parent && index-- == 0) return device;
    return NULL;
}

static int list_processes(Device *device, uint64_t graphics, unsigned *count, ProcessInfo *infos) {
    int error = begin_query(device);
    if (error || device->list_error) return error ? error : (int)device->list_error;
    unsigned room = *count;
    *count = 0;
    for (const Process *p = device->processes; p < device->processes + MAX_PROCESSES; p++) {
        if (!p->listed_pid || p->graphics != graphics || !is_current(p)) continue;
        if (*count < room) infos[*count] = (ProcessInfo){p->listed_pid, p->bytes, ~0u, ~0u};
        ++*count;
    }
    if (*count > room) return INSUFFICIENT_SIZE;
    device->lists_served++;
    return SUCCESS;
}

static int copy_text(char *buffer, unsigned size, const char *text) {
    return snprintf(buffer, size, "%s", text) < (int)size ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlInitWithFlags(unsigned flags) {
    (void)flags;
    if (!state) {
        const char *path = getenv("STAND_IN_NVML_STATE");
        int file = path ? open(path, O_RDWR) : -1;
        if (file < 0) return DRIVER_NOT_LOADED;
        void *mapped = mmap(NULL, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
        if (mapped == MAP_FAILED) return DRIVER_NOT_LOADED;
        state = mapped;
    }
    if (state->init_error) return state->init_error;
    users++;
    return SUCCESS;
}

int nvmlShutdown(void) {
    if (!users) return UNINITIALIZED;
    users--;
    return SUCCESS;
}

const char *nvmlErrorString(int code) {
    (void)code;
    return "Stand-in error";
}

int nvmlSystemGetDriverVersion(char *buffer, unsigned size) {
    return copy_text(buffer, size, "580.65.06");
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    *version = 13000;
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    if (!users) return UNINITIALIZED;
    for (*count = 0; find_device(0, *count); ++*count) {}
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **device) {
    if (!users) return UNINITIALIZED;
    *device = find_device(0, index);
    return *device ? (int)(*device)->open_error : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
    if (!users) return UNINITIALIZED;
    for (*device = state->devices; *device < state->devices + state->count; ++*device)
        if (strcmp((*device)->uuid, uuid) == 0) return (*device)->open_error;
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(Device *device, char *buffer, unsigned size) {
    return copy_text(buffer, size, device->uuid);
}

int nvmlDeviceGetName(Device *device, char *buffer, unsigned size) {
    return copy_text(buffer, size, device->name);
}

int nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) {
    *major = device->capability_major;
    *minor = device->capability_minor;
    return device->mig_parent ? INVALID_ARGUMENT : SUCCESS;
}

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    *current = *pending = device->mig_enabled;
    return device->mig_enabled ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    *count = device->mig_enabled ? MIG_SLOTS : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *card, unsigned index, Device **instance) {
    *instance = find_device(card - state->devices + 1, index);
    return *instance ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(Device *device, MemoryV1 *memory) {
    int error = begin_query(device);
    if (error) return error;
    uint64_t used = used_bytes(device) + device->reserved;
    *memory = (MemoryV1){device->total, device->total - used, used};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Device *device, MemoryV2 *memory) {
    if (memory->version != (2u << 24 | sizeof *memory)) return ARGUMENT_VERSION_MISMATCH;
    int error = begin_query(device);
    if (error || device->v2_error) return error ? error : (int)device->v2_error;
    memory->total = device->total;
    memory->reserved = device->reserved;
    memory->used = used_bytes(device);
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *device, unsigned *count, ProcessInfo *infos) {
    return list_processes(device, 0, count, infos);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Device *device, unsigned *count, ProcessInfo *infos) {
    return list_processes(device, 1, count, infos);
}
