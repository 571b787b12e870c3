/* Preloaded into a test's processes, so that the disk and the clock fail for them alone.
 *
 * SYSTEM_FAULTS names a folder of switches, and SYSTEM_FAULTS_DISK the folder that is the disk:
 *   full         writes fail with ENOSPC, but a process may use again what it has freed
 *   stalled      writes block
 *   clock        the wall clock is off by the seconds in this file
 *   kill-before  SIGKILL for the first process about to publish a path that ends in this text
 *   kill-after   the same, once it has published it */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

static size_t freed_bytes;

static char *switch_path(char *path, const char *name) {
    snprintf(path, PATH_MAX, "%s/%s", getenv("SYSTEM_FAULTS"), name);
    return path;
}

static int is_on(const char *name, char *text) {
    char path[PATH_MAX];
    int kept_errno = errno, file = open(switch_path(path, name), O_RDONLY | O_CLOEXEC);
    if (file >= 0) {
        ssize_t size = read(file, text, PATH_MAX - 1);
        text[size > 0 ? size : 0] = 0;
        close(file);
    }
    errno = kept_errno;
    return file >= 0;
}

static int on_disk(const char *path) {
    const char *disk = getenv("SYSTEM_FAULTS_DISK");
    return disk && !strncmp(path, disk, strlen(disk));
}

ssize_t write(int file, const void *content, size_t size) {
    char name[32], text[PATH_MAX] = {0};
    snprintf(name, sizeof name, "/proc/self/fd/%d", file);
    if (readlink(name, text, sizeof text - 1) > 0 && on_disk(text)) {
        while (is_on("stalled", text)) usleep(20000);
        if (is_on("full", text)) {
            if (size > freed_bytes) return errno = ENOSPC, -1;
            freed_bytes -= size;
        }
    }
    return REAL(write)(file, content, size);
}

int unlink(const char *path) {
    struct stat status;
    char text[PATH_MAX];
    if (on_disk(path) && is_on("full", text) && !stat(path, &status) && status.st_nlink == 1)
        freed_bytes += status.st_size;
    return REAL(unlink)(path);
}

static void die_if_named(const char *name, const char *path) {
    char ending[PATH_MAX];
    if (!on_disk(path) || !is_on(name, ending) || strlen(ending) > strlen(path)) return;
    if (strcmp(path + strlen(path) - strlen(ending), ending)) return;
    if (!REAL(unlink)(switch_path(ending, name))) kill(getpid(), SIGKILL);
}

int link(const char *draft, const char *path) {
    die_if_named("kill-before", path);
    int failed = REAL(link)(draft, path);
    if (!failed) die_if_named("kill-after", path);
    return failed;
}

int linkat(int from, const char *draft, int to, const char *path, int flags) {
    return from == AT_FDCWD && to == AT_FDCWD ? link(draft, path)
                                              : REAL(linkat)(from, draft, to, path, flags);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    char seconds[PATH_MAX];
    int failed = REAL(clock_gettime)(clock, now);
    if (!failed && clock == CLOCK_REALTIME && is_on("clock", seconds)) now->tv_sec += atol(seconds);
    return failed;
}
