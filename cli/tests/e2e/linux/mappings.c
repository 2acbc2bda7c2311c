// Reads and maps each file that is named, in the ways that programs do. It holds the bytes of `expected`.
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE 4096L
#define CHECK(truth) ((truth) ? (void)0 : err(1, "%s, line %d", name, __LINE__))

static const char *name;
static sigjmp_buf caught;

static char expected(long at) {
    int is_hole = strstr(name, "sparse") && at / (256 << 10) % 3 == 1;
    return is_hole ? 0 : 1 + (at + at / PAGE) % 251;
}

static int holds(const char *bytes, long at, long size) {
    for (long each = 0; each < size; each++)
        if (bytes[each] != expected(at + each)) return 0;
    return 1;
}

static void on_signal(int number) { siglongjmp(caught, number); }

static int signal_of(volatile char *at, int writes) {
    int number = sigsetjmp(caught, 1);
    if (!number) writes ? (void)(*at = 1) : (void)*at;
    return number;
}

static void check_reads(int file, long size) {
    char *bytes = malloc(size + 1);
    CHECK(pread(file, bytes, size + 1, 0) == size && holds(bytes, 0, size));
    for (long at = 1; at < size; at += 100003) {
        long wanted = size - at < 70001 ? size - at : 70001;
        CHECK(pread(file, bytes, 70001, at) == wanted && holds(bytes, at, wanted));
    }
    CHECK(pread(file, bytes, 1, size) == 0 && pread(file, bytes, 1, size + PAGE) == 0);
    CHECK(pread(file, (void *)(PAGE + 1), 1, 0) < 0 && errno == EFAULT);
    free(bytes);
}

static void check_mappings(int file, long size, int sharing) {
    long padded = (size + PAGE - 1) / PAGE * PAGE;
    char *all = mmap(NULL, padded + PAGE, PROT_READ, sharing, file, 0);
    CHECK(all[size / 2] == expected(size / 2) && holds(all, 0, size));
    CHECK(size == padded || all[padded - 1] == 0);
    CHECK(signal_of(all + padded, 0) == SIGBUS && signal_of(all, 1) == SIGSEGV);

    // One page of the file, between pages that are not its own.
    long at = padded / 2 / PAGE * PAGE;
    char *three = mmap(NULL, 3 * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mmap(three + PAGE, PAGE, PROT_READ, MAP_PRIVATE | MAP_FIXED, file, at);
    CHECK(three[PAGE] == expected(at) && three[0] == 0 && three[2 * PAGE] == 0);
    CHECK(syscall(SYS_futex, three + PAGE, FUTEX_WAKE, 1) == 0);
    CHECK(syscall(SYS_futex, all, FUTEX_WAKE, 1) == 0);

    // A write survives faults beside it, and shows nowhere else.
    char *own = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
    own[0] = -1;
    CHECK(holds(own + 1, 1, size - 1));
    own[size - 1] = -1;
    CHECK(own[0] == -1 && holds(own + 1, 1, size - 2) && holds(all, 0, size));
    CHECK(!madvise(own, size, MADV_DONTNEED) && holds(own, 0, size));
}

int main(int count, char **names) {
    signal(SIGBUS, on_signal);
    signal(SIGSEGV, on_signal);
    while (--count) {
        struct stat found;
        int file = open(name = names[count], O_RDONLY);
        CHECK(!fstat(file, &found));
        check_mappings(file, found.st_size, MAP_PRIVATE);
        check_mappings(file, found.st_size, MAP_SHARED);
        check_reads(file, found.st_size);
    }
}
