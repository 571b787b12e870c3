/* Preloaded into a test's processes: NFS's cache of "no such file", which here never expires.
 *
 * While the file $CACHED_MISSES/INODE/NAME exists, NAME and all below it seem absent from the
 * folder with that inode. Listing the folder drops its misses. Only absolute paths are affected. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))

static char *miss_path(char *path, const struct stat *folder, const char *name) {
    snprintf(path, PATH_MAX, "%s/%lu/%s", getenv("CACHED_MISSES"), folder->st_ino, name);
    return path;
}

/* A request to create a name goes to the server, so only the folders above it can be hidden. */
static int is_hidden(const char *path, int creates) {
    char names[PATH_MAX], above[PATH_MAX] = "/", miss[PATH_MAX], *rest = names, *name;
    struct stat folder;
    if (path[0] != '/' || strlen(path) > PATH_MAX / 2) return 0;
    strcpy(names, path);
    while ((name = strsep(&rest, "/")) && (rest || !creates)) {
        if (!*name) continue;
        if (fstatat(AT_FDCWD, above, &folder, 0)) return 0;
        if (!access(miss_path(miss, &folder, name), F_OK)) return errno = ENOENT, 1;
        strcat(strcat(above, name), "/");
    }
    return 0;
}

struct dirent64 *readdir64(DIR *listing) {
    static unsigned count;
    char misses[PATH_MAX], dropped[PATH_MAX];
    struct stat folder;
    int kept_errno = errno;
    snprintf(dropped, PATH_MAX, "%s/dropped-%d-%u", getenv("CACHED_MISSES"), getpid(), count++);
    if (!fstat(dirfd(listing), &folder)) rename(miss_path(misses, &folder, ""), dropped);
    errno = kept_errno;
    return REAL(readdir64)(listing);
}

int open64(const char *path, int flags, ...) {
    va_list more;
    va_start(more, flags);
    mode_t mode = va_arg(more, mode_t);
    va_end(more);
    return is_hidden(path, flags & O_CREAT) ? -1 : REAL(open64)(path, flags, mode);
}

int stat64(const char *path, struct stat64 *status) {
    return is_hidden(path, 0) ? -1 : REAL(stat64)(path, status);
}

int lstat64(const char *path, struct stat64 *status) {
    return is_hidden(path, 0) ? -1 : REAL(lstat64)(path, status);
}

int mkdir(const char *path, mode_t mode) {
    return is_hidden(path, 1) ? -1 : REAL(mkdir)(path, mode);
}

DIR *opendir(const char *path) {
    return is_hidden(path, 0) ? NULL : REAL(opendir)(path);
}
