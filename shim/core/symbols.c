#include "symbols.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "text.h"

typedef const struct link_map library;

bool is_ours(void *function) {
    Dl_info theirs, ours;
    return dladdr(function, &theirs) && dladdr((void *)is_ours, &ours) && theirs.dli_fbase == ours.dli_fbase;
}

static library *library_of(void *opened) {
    struct link_map *map;
    return opened && !dlinfo(opened, RTLD_DI_LINKMAP, &map) ? map : NULL;
}

/* The dynamic section. */

static uintptr_t dynamic_value(library *l, ElfW(Sxword) tag) {
    for (const ElfW(Dyn) *entry = l->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_ptr;
    return 0;
}

/* glibc has made these addresses absolute, and other loaders have not. */
static void *dynamic_address(library *l, ElfW(Sxword) tag) {
    uintptr_t address = dynamic_value(l, tag);
    return (void *)(address && address < l->l_addr ? l->l_addr + address : address);
}

/* Only the hash tables say. In GNU's, the last symbol ends the chain that begins latest. */
static size_t symbol_count(library *l) {
    const uint32_t *plain = dynamic_address(l, DT_HASH), *gnu = dynamic_address(l, DT_GNU_HASH);
    if (plain || !gnu) return plain ? plain[1] : 0;
    uint32_t bucket_count = gnu[0], first_hashed = gnu[1], filter_words = gnu[2], last = 0;
    const uint32_t *buckets = (const uint32_t *)((const ElfW(Addr) *)(gnu + 4) + filter_words);
    const uint32_t *chains = buckets + bucket_count;
    for (uint32_t i = 0; i < bucket_count; i++) last = buckets[i] > last ? buckets[i] : last;
    if (last < first_hashed) return first_hashed;
    while (!(chains[last - first_hashed] & 1)) last++;
    return last + 1;
}

/* Writing where the loader has forbidden it. */

typedef struct {
    uintptr_t address;
    int protection; /* negative until its segment is found */
} place;

static int find_protection(struct dl_phdr_info *object, size_t size, void *data) {
    place *p = data;
    uintptr_t page = sysconf(_SC_PAGESIZE);
    bool is_sealed = false;
    (void)size;
    for (const ElfW(Phdr) *segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; segment++) {
        uintptr_t from = object->dlpi_addr + segment->p_vaddr, to = from + segment->p_memsz;
        if (segment->p_type == PT_GNU_RELRO) is_sealed = p->address >= (from & -page) && p->address < (to & -page);
        if (segment->p_type != PT_LOAD || p->address < from || p->address >= to) continue;
        p->protection =
            PROT_READ | (segment->p_flags & PF_W ? PROT_WRITE : 0) | (segment->p_flags & PF_X ? PROT_EXEC : 0);
    }
    if (is_sealed) p->protection = PROT_READ;
    return p->protection >= 0;
}

static bool overwrite(ElfW(Addr) * word, uintptr_t value) {
    place p = {(uintptr_t)word, -1};
    dl_iterate_phdr(find_protection, &p);
    void *page = (void *)(p.address & -(uintptr_t)sysconf(_SC_PAGESIZE));
    if (p.protection < 0 || mprotect(page, 1, p.protection | PROT_WRITE)) return false;
    *word = value;
    mprotect(page, 1, p.protection);
    return true;
}

/* Exports. */

void *find_export(void *opened, const char *name) {
    library *l = library_of(opened);
    if (!l) return NULL;
    const ElfW(Sym) *symbols = dynamic_address(l, DT_SYMTAB);
    const char *names = dynamic_address(l, DT_STRTAB);
    for (size_t i = symbol_count(l); i--;)
        if (symbols[i].st_shndx != SHN_UNDEF && !strcmp(names + symbols[i].st_name, name))
            return (void *)(l->l_addr + symbols[i].st_value);
    return NULL;
}

int redirect_exports(void *opened, redirection replacement) {
    library *l = library_of(opened);
    if (!l) return 0;
    ElfW(Sym) *symbols = dynamic_address(l, DT_SYMTAB);
    const char *names = dynamic_address(l, DT_STRTAB);
    int changed = 0;
    for (size_t i = symbol_count(l); i--;) {
        bool is_function = symbols[i].st_shndx != SHN_UNDEF && ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC;
        void *address = is_function ? replacement(names + symbols[i].st_name) : NULL;
        if (address) changed += overwrite(&symbols[i].st_value, (uintptr_t)address - l->l_addr);
    }
    return changed;
}

/* Imports. */

static int redirect_table(library *l, ElfW(Sxword) table_tag, ElfW(Sxword) size_tag, redirection replacement) {
    const ElfW(Sym) *symbols = dynamic_address(l, DT_SYMTAB);
    const char *names = dynamic_address(l, DT_STRTAB);
    const ElfW(Rela) *relocations = dynamic_address(l, table_tag);
    size_t count = dynamic_value(l, size_tag) / sizeof *relocations;
    int changed = 0;
    for (size_t i = 0; i < count; i++) {
        const ElfW(Sym) *symbol = &symbols[ELF64_R_SYM(relocations[i].r_info)];
        void *address = symbol->st_name ? replacement(names + symbol->st_name) : NULL;
        if (address) changed += overwrite((ElfW(Addr) *)(l->l_addr + relocations[i].r_offset), (uintptr_t)address);
    }
    return changed;
}

static int redirect_library(const char *path, library *spared, redirection replacement) {
    void *opened = dlopen(*path ? path : NULL, RTLD_LAZY | RTLD_NOLOAD);
    library *l = library_of(opened);
    int changed = 0;
    if (l && l != spared) {
        changed += redirect_table(l, DT_JMPREL, DT_PLTRELSZ, replacement);
        changed += redirect_table(l, DT_RELA, DT_RELASZ, replacement);
    }
    if (opened) dlclose(opened);
    return changed;
}

int redirect_imports(const char *path, redirection replacement) { return redirect_library(path, NULL, replacement); }

static int note_path(struct dl_phdr_info *object, size_t size, void *paths) {
    (void)size;
    text_add(paths, object->dlpi_name, strlen(object->dlpi_name) + 1);
    return 0;
}

void redirect_all_imports(void *spared, redirection replacement) {
    text paths = {0};
    dl_iterate_phdr(note_path, &paths);
    for (size_t at = 0; !paths.broken && at < paths.length; at += strlen(paths.bytes + at) + 1)
        redirect_library(paths.bytes + at, library_of(spared), replacement);
    free(paths.bytes);
}
