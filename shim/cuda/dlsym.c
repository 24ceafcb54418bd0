/* CUDA's runtime opens the driver and looks its functions up, so preloaded symbols alone would see nothing.
 *
 * dlsym tells from its return address who is asking, and RTLD_NEXT depends on that. So all but CUDA's names are passed
 * on by a jump, which C cannot promise. Sanitizers and allocators call dlsym before any constructor has run, and before
 * the functions that they replace can be used: that path calls nothing else in libc. */
#include <dlfcn.h>

#include "tap.h"

#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

typedef void *(*look_up)(void *library, const char *name);

#if defined(__x86_64__)
#define FIRST_GLIBC "GLIBC_2.2.5"
#define ENTRY \
    "endbr64\n" \
    "push %rdi\n.cfi_adjust_cfa_offset 8\n" \
    "push %rsi\n.cfi_adjust_cfa_offset 8\n" \
    "push %rsi\n.cfi_adjust_cfa_offset 8\n" /* which aligns the stack */ \
    "call choose_look_up\n" \
    "pop %rsi\n.cfi_adjust_cfa_offset -8\n" \
    "pop %rsi\n.cfi_adjust_cfa_offset -8\n" \
    "pop %rdi\n.cfi_adjust_cfa_offset -8\n" \
    "jmp *%rax\n"
#elif defined(__aarch64__)
#define FIRST_GLIBC "GLIBC_2.17"
#define ENTRY \
    "hint 34\n" /* bti c */ \
    "stp x29, x30, [sp, -32]!\n.cfi_adjust_cfa_offset 32\n.cfi_rel_offset x29, 0\n.cfi_rel_offset x30, 8\n" \
    "stp x0, x1, [sp, 16]\n" \
    "bl choose_look_up\n" \
    "mov x16, x0\n" \
    "ldp x0, x1, [sp, 16]\n" \
    "ldp x29, x30, [sp], 32\n.cfi_adjust_cfa_offset -32\n.cfi_restore x29\n.cfi_restore x30\n" \
    "br x16\n"
#endif

#ifdef ENTRY

extern void *dlvsym(void *, const char *, const char *) __attribute__((weak)); /* which musl lacks */

/* Another preloaded library's, or else libc's. */
EARLY static look_up find_next(void) {
    static _Atomic(look_up) next;
    if (next) return next;
    look_up of_libc = dlvsym ? dlvsym(RTLD_NEXT, "dlsym", FIRST_GLIBC)
                             : find_export(dlopen("libc.so", RTLD_LAZY | RTLD_NOLOAD), "dlsym");
    return next = of_libc(RTLD_NEXT, "dlsym");
}

EARLY __attribute__((used)) look_up choose_look_up(void *library, const char *name) {
    bool is_cudas = name && name[0] == 'c' && name[1] == 'u' && name[2] >= 'A' && name[2] <= 'Z';
    return is_cudas && library != RTLD_NEXT && is_hooked_name(name) ? look_up_in_cuda : find_next();
}

__asm__(".pushsection .text\n.globl dlsym\n.type dlsym, %function\n.p2align 4\ndlsym:\n.cfi_startproc\n" ENTRY
        ".cfi_endproc\n.size dlsym, . - dlsym\n.popsection\n");

#else /* Other processors have the routes that need no dlsym. */

static look_up find_next(void) { return dlsym; }

#endif

void *next_dlsym(void *library, const char *name) {
    void *volatile found = find_next()(library, name); /* not a jump: RTLD_NEXT is to mean the one after the shim */
    return found;
}
