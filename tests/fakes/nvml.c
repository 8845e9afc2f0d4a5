/* A stand-in for libnvidia-ml.so.1, loaded by the real pynvml. Its state is the file $FAKE_NVML, mapped into every
 * process; gpus.py mirrors the two structures. Any function fails with a chosen code when `failing` names it.
 * Every call takes `call_us`; with `one_at_a_time`, the calls of a process also queue for each other.
 * $FAKE_NVML_CGROUP lists the cards that a process may open. Under the name libcuda.so.1, it also numbers them as CUDA. */
#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef unsigned u32;
typedef struct {
    char uuid[64], name[64];
    u32 limit_mw, low_mw, high_mw, top_mhz, lock_mhz, memory_lock_mhz, memory_mhz[6];
    u32 architecture, gpm, reasons, mig, virtualization, foreign_pid, writes, busy_percent, ignores_lock;
    u32 handle_error, minor, persistence, seen_mhz, module_w;
    double since_s, joules, earlier_w;
} Card;
typedef struct { u32 count, call_us, one_at_a_time; char failing[508]; Card cards[8]; } Host;

static Host *host;

static void linger(void) {
    static pthread_mutex_t driver = PTHREAD_MUTEX_INITIALIZER;
    if (!host || !host->call_us) return;
    int queues = host->one_at_a_time;
    if (queues) pthread_mutex_lock(&driver);
    usleep(host->call_us);
    if (queues) pthread_mutex_unlock(&driver);
}

static int fault(const char *function) {
    if (!host) return 1;
    char wanted[128];
    snprintf(wanted, sizeof wanted, "%s=", function);
    char *found = strstr(host->failing, wanted);
    return found ? atoi(found + strlen(wanted)) : 0;
}
#define ENTER do { linger(); int code = fault(__func__); if (code) return code; } while (0)
#define GETTER(name, value) int nvmlDeviceGet##name(Card *c, u32 *out) { ENTER; *out = (value); return 0; }

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}
static double speed(Card *c) {
    double capped = cbrt(fmax(0.01, (c->limit_mw / (double)c->high_mw - 0.2) / 0.8));
    return fmin(capped, c->lock_mhz && !c->ignores_lock ? c->lock_mhz / (double)c->top_mhz : 1);
}
static double watts(Card *c) { return c->high_mw / 1e3 * (0.2 + 0.8 * pow(speed(c), 3)); }

static int change(Card *c, const char *function, u32 *field, u32 value, int valid) {
    linger();
    c->writes++;
    if (fault(function)) return fault(function);
    if (!valid) return 2;
    double at = now();
    c->earlier_w = watts(c), c->joules += watts(c) * (at - c->since_s), c->since_s = at, *field = value;
    return 0;
}

static int fill(u32 *count, u32 *out, u32 *values, u32 n) {
    u32 room = *count;
    *count = n;
    if (room < n) return 7;
    memcpy(out, values, n * sizeof *out);
    return 0;
}

int nvmlInitWithFlags(u32 flags) {
    int file = open(getenv("FAKE_NVML") ?: "", O_RDWR);
    host = file < 0 ? NULL : mmap(NULL, sizeof *host, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (file < 0) return 9;
    close(file);
    return fault(__func__);
}
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int code) { return "fake failure"; }
int nvmlSystemGetDriverVersion(char *out, u32 size) { ENTER; strcpy(out, "590.48"); return 0; }
int nvmlDeviceGetCount_v2(u32 *out) { ENTER; *out = host->count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(u32 i, Card **out) {
    ENTER;
    char *allowed = getenv("FAKE_NVML_CGROUP");
    *out = host->cards + i;
    return i >= host->count ? 2 : allowed && !strchr(allowed, '0' + i) ? 4 : (*out)->handle_error;
}
int nvmlDeviceGetUUID(Card *c, char *out, u32 size) { ENTER; strcpy(out, c->uuid); return 0; }
int nvmlDeviceGetName(Card *c, char *out, u32 size) { ENTER; strcpy(out, c->name); return 0; }
GETTER(Architecture, c->architecture)
GETTER(VirtualizationMode, c->virtualization)
GETTER(PowerManagementLimit, c->limit_mw)
GETTER(EnforcedPowerLimit, c->limit_mw)
GETTER(MinorNumber, c->minor)
GETTER(PersistenceMode, c->persistence)
GETTER(PowerUsage, watts(c) * 1e3)
int nvmlDeviceGetMigMode(Card *c, u32 *mode, u32 *pending) { ENTER; *mode = *pending = c->mig; return 0; }
int nvmlDeviceGetUtilizationRates(Card *c, u32 *out) { ENTER; out[0] = c->busy_percent, out[1] = 35; return 0; }
int nvmlDeviceGetCurrentClocksEventReasons(Card *c, unsigned long long *out) { ENTER; *out = c->reasons; return 0; }
int nvmlDeviceGetCurrentClocksThrottleReasons(Card *c, unsigned long long *out) { ENTER; *out = c->reasons; return 0; }
int nvmlDeviceGetPowerManagementLimitConstraints(Card *c, u32 *low, u32 *high) {
    ENTER; *low = c->low_mw, *high = c->high_mw; return 0;
}
int nvmlDeviceGetClockInfo(Card *c, u32 type, u32 *out) {
    ENTER; *out = type == 2 ? c->memory_lock_mhz ?: c->memory_mhz[0] : c->seen_mhz ?: lround(speed(c) * c->top_mhz); return 0;
}
int nvmlDeviceGetMaxClockInfo(Card *c, u32 type, u32 *out) { ENTER; *out = type == 2 ? c->memory_mhz[0] : c->top_mhz; return 0; }
int nvmlDeviceGetTotalEnergyConsumption(Card *c, unsigned long long *out) {
    ENTER;
    double after_s = floor(now() * 10) / 10 - c->since_s; /* it advances ten times a second */
    *out = 1e3 * (c->joules + after_s * (after_s < 0 ? c->earlier_w : watts(c)) + c->module_w * (c->since_s + after_s));
    return 0;
}
int nvmlDeviceGetFieldValues(Card *c, int count, u32 (*fields)[10]) {
    ENTER;
    for (int i = 0; i < count; i++) fields[i][6] = 1, fields[i][7] = fields[i][0] == 186 ? 0 : 3, fields[i][8] = watts(c) * 1e3;
    return 0;
}
int nvmlDeviceGetSupportedMemoryClocks(Card *c, u32 *count, u32 *out) {
    ENTER;
    u32 n = 0;
    while (n < 6 && c->memory_mhz[n]) n++;
    return fill(count, out, c->memory_mhz, n);
}
int nvmlDeviceGetSupportedGraphicsClocks(Card *c, u32 memory_mhz, u32 *count, u32 *out) {
    ENTER;
    u32 clocks[256], n = 0;
    for (int mhz = memory_mhz == 405 ? 420 : c->top_mhz; mhz >= 210; mhz -= 15) clocks[n++] = mhz;
    return fill(count, out, clocks, n);
}
int nvmlDeviceGetComputeRunningProcesses_v3(Card *c, u32 *count, u32 *out) {
    ENTER; return fill(count, out, &c->foreign_pid, c->foreign_pid != 0);
}
int nvmlDeviceGetComputeRunningProcesses_v2(Card *c, u32 *count, u32 *out) {
    ENTER; return fill(count, out, &c->foreign_pid, c->foreign_pid != 0);
}

int nvmlDeviceSetPersistenceMode(Card *c, u32 on) { return change(c, __func__, &c->persistence, on, 1); }
int nvmlDeviceSetPowerManagementLimit(Card *c, u32 mw) {
    return change(c, __func__, &c->limit_mw, mw, c->low_mw <= mw && mw <= c->high_mw);
}
int nvmlDeviceSetGpuLockedClocks(Card *c, u32 low, u32 high) { return change(c, __func__, &c->lock_mhz, high, low <= high); }
int nvmlDeviceResetGpuLockedClocks(Card *c) { return change(c, __func__, &c->lock_mhz, 0, 1); }
int nvmlDeviceSetMemoryLockedClocks(Card *c, u32 low, u32 high) { return change(c, __func__, &c->memory_lock_mhz, high, 1); }
int nvmlDeviceResetMemoryLockedClocks(Card *c) { return change(c, __func__, &c->memory_lock_mhz, 0, 1); }

/* CUDA puts the fastest card first. This one takes only a single index in CUDA_VISIBLE_DEVICES. */
static int faster(const void *a, const void *b) { return (*(Card **)b)->top_mhz - (*(Card **)a)->top_mhz; }
int cuInit(u32 flags) { return nvmlInitWithFlags(0) ?: fault(__func__); }
int cuDeviceGetCount(int *out) { *out = 1; return 0; }
int cuDeviceGet(int *out, int index) { *out = atoi(getenv("CUDA_VISIBLE_DEVICES")); return 0; }
int cuDeviceGetUuid(unsigned char *out, int device) {
    Card *order[8];
    for (u32 i = 0; i < host->count; i++) order[i] = host->cards + i;
    qsort(order, host->count, sizeof *order, faster);
    for (char *digits = order[device]->uuid + 4; *digits; digits += 2) sscanf(digits += *digits == '-', "%2hhx", out++);
    return 0;
}

int nvmlGpmQueryDeviceSupport(Card *c, u32 *out) { ENTER; out[1] = c->gpm; return 0; }
int nvmlGpmSampleAlloc(double **sample) { ENTER; *sample = calloc(1, sizeof **sample); return 0; }
int nvmlGpmSampleGet(Card *c, double *sample) { ENTER; *sample = now(); return 0; }
typedef struct { u32 version, count; double *first, *second; struct { u32 id, status; double value; void *info[3]; } metrics[]; } Gpm;
int nvmlGpmMetricsGet(Gpm *g) {
    ENTER;
    if (g->version != 1 || *g->second - *g->first < 0.1) return 2;
    for (u32 i = 0; i < g->count; i++) g->metrics[i].value = 5.0 * g->metrics[i].id, g->metrics[i].status = g->metrics[i].id == 11 ? 3 : 0;
    return 0;
}
