/* Descriptors are the application's: it may close any of them, and open something else under the same number. So the
 * shim remembers which file each of its own was, and checks that before it uses one. */
#pragma once
#include <stdbool.h>
#include <sys/types.h>

typedef struct {
    int number; /* -1 for none */
    dev_t device;
    ino_t inode;
} descriptor;

descriptor descriptor_note(int number); /* none, if it is not open */
descriptor descriptor_take(int number); /* the same, after moving it above the numbers that applications count on */

bool descriptor_is_intact(const descriptor *);
int descriptor_number(const descriptor *); /* -1 unless it is intact, so that a call fails with EBADF */
void descriptor_close(descriptor *);
