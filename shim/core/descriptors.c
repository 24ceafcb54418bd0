#include "descriptors.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { FIRST_HIGH_NUMBER = 500 };

descriptor descriptor_note(int number) {
    struct stat file;
    if (fstat(number, &file)) return (descriptor){.number = -1};
    return (descriptor){number, file.st_dev, file.st_ino};
}

descriptor descriptor_take(int number) {
    for (int least = FIRST_HIGH_NUMBER; least > number && number >= 0; least /= 2) { /* the limit may be lower */
        int high = fcntl(number, F_DUPFD_CLOEXEC, least);
        if (high < 0) continue;
        close(number);
        return descriptor_note(high);
    }
    return descriptor_note(number);
}

bool descriptor_is_intact(const descriptor *d) {
    descriptor now = descriptor_note(d->number);
    return now.number >= 0 && now.device == d->device && now.inode == d->inode;
}

int descriptor_number(const descriptor *d) { return descriptor_is_intact(d) ? d->number : -1; }

void descriptor_close(descriptor *d) {
    if (descriptor_is_intact(d)) close(d->number);
    d->number = -1;
}
