/* Redirects what an already loaded library imports. This is how clfreq.install() gets between pyopencl and its
 * loader, at a few nanoseconds a call, after it is too late for LD_PRELOAD or a layer. */
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shim.h"

typedef struct {
    const struct link_map *library;
    uintptr_t read_only_from, read_only_to;
} search;

static int find_read_only_pages(struct dl_phdr_info *object, size_t size, void *data) {
    search *s = data;
    uintptr_t page = sysconf(_SC_PAGESIZE);
    (void)size;
    if (object->dlpi_addr != s->library->l_addr) return 0;
    for (const ElfW(Phdr) *h = object->dlpi_phdr; h < object->dlpi_phdr + object->dlpi_phnum; h++)
        if (h->p_type == PT_GNU_RELRO) {
            s->read_only_from = (object->dlpi_addr + h->p_vaddr) & -page;
            s->read_only_to = (object->dlpi_addr + h->p_vaddr + h->p_memsz) & -page;
        }
    return 1;
}

static uintptr_t dynamic_entry(const struct link_map *library, ElfW(Sxword) tag, bool is_address) {
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) /* glibc has made addresses absolute, and other loaders have not */
            return entry->d_un.d_ptr + (is_address && entry->d_un.d_ptr < library->l_addr ? library->l_addr : 0);
    return 0;
}

/* `replacement` gives the new address for a name, or NULL. Returns how many were changed. */
int redirect_imports(const char *path, void *(*replacement)(const char *name)) {
    struct link_map *library;
    void *opened = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!opened || dlinfo(opened, RTLD_DI_LINKMAP, &library)) return 0;
    search s = {.library = library};
    dl_iterate_phdr(find_read_only_pages, &s);
    const ElfW(Sym) *symbols = (const void *)dynamic_entry(library, DT_SYMTAB, true);
    const char *names = (const void *)dynamic_entry(library, DT_STRTAB, true);
    const ElfW(Sxword) tables[2][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    size_t protected_bytes = s.read_only_to - s.read_only_from;
    int changed = 0;
    if (!protected_bytes || !mprotect((void *)s.read_only_from, protected_bytes, PROT_READ | PROT_WRITE)) {
        for (int t = 0; t < 2; t++) {
            const ElfW(Rela) *relocations = (const void *)dynamic_entry(library, tables[t][0], true);
            for (size_t i = 0; i < dynamic_entry(library, tables[t][1], false) / sizeof *relocations; i++) {
                void *address = replacement(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name);
                if (address) {
                    *(void **)(library->l_addr + relocations[i].r_offset) = address;
                    changed++;
                }
            }
        }
        if (protected_bytes) mprotect((void *)s.read_only_from, protected_bytes, PROT_READ);
    }
    dlclose(opened);
    return changed;
}
