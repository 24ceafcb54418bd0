#include "imports.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

/* The pages of a library that were made read-only once it was loaded. */
typedef struct {
    const struct link_map *library;
    uintptr_t from, to;
} sealed_pages;

static int find_sealed_pages(struct dl_phdr_info *object, size_t size, void *data) {
    sealed_pages *sealed = data;
    uintptr_t page = sysconf(_SC_PAGESIZE);
    (void)size;
    if (object->dlpi_addr != sealed->library->l_addr) return 0;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        if (segment->p_type != PT_GNU_RELRO) continue;
        sealed->from = (object->dlpi_addr + segment->p_vaddr) & -page;
        sealed->to = (object->dlpi_addr + segment->p_vaddr + segment->p_memsz) & -page;
    }
    return 1;
}

static uintptr_t dynamic_value(const struct link_map *library, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_ptr;
    return 0;
}

/* glibc has made these addresses absolute, and other loaders have not. */
static const void *dynamic_address(const struct link_map *library, ElfW(Sxword) tag) {
    uintptr_t address = dynamic_value(library, tag);
    return (const void *)(address < library->l_addr ? library->l_addr + address : address);
}

static int redirect_table(const struct link_map *library, ElfW(Sxword) table_tag, ElfW(Sxword) size_tag,
                          void *(*replacement)(const char *name)) {
    const ElfW(Sym) *symbols = dynamic_address(library, DT_SYMTAB);
    const char *names = dynamic_address(library, DT_STRTAB);
    const ElfW(Rela) *relocations = dynamic_address(library, table_tag);
    size_t count = dynamic_value(library, size_tag) / sizeof *relocations;
    int changed = 0;
    for (size_t i = 0; i < count; i++) {
        void *address = replacement(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name);
        if (!address) continue;
        *(void **)(library->l_addr + relocations[i].r_offset) = address;
        changed++;
    }
    return changed;
}

int redirect_imports(const char *path, void *(*replacement)(const char *name)) {
    struct link_map *library;
    void *opened = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!opened || dlinfo(opened, RTLD_DI_LINKMAP, &library)) return 0;
    sealed_pages sealed = {.library = library};
    dl_iterate_phdr(find_sealed_pages, &sealed);
    size_t sealed_bytes = sealed.to - sealed.from;
    int changed = 0;
    if (!sealed_bytes || !mprotect((void *)sealed.from, sealed_bytes, PROT_READ | PROT_WRITE)) {
        changed += redirect_table(library, DT_JMPREL, DT_PLTRELSZ, replacement);
        changed += redirect_table(library, DT_RELA, DT_RELASZ, replacement);
        if (sealed_bytes) mprotect((void *)sealed.from, sealed_bytes, PROT_READ);
    }
    dlclose(opened);
    return changed;
}
