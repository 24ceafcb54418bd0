/* An image in memory comes with no length. Its outermost header, which the driver has accepted, says where it ends, and
 * everything within is checked against that. */
#include "images.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../core/core.h"
#include "../core/hash.h"

/* A library's machine code is mostly never paged in, so of a large image only samples are hashed. */
enum { HASHED_WHOLE_BYTES = 2 << 20, SAMPLES = 32, SAMPLE_BYTES = 1024 };
enum { PTX_HEADER_BYTES = 1 << 16, MAX_LINKED_PARTS = 4096 };
static const size_t MAX_IMAGE_BYTES = INT32_MAX;

static const char FAT_MAGIC[] = "\x50\xED\x55\xBA", WRAPPER_MAGIC[] = "\xB1\x43\x62\x46";
static const char PTX_SECTION[] = ".nv_debug_ptx_txt"; /* of a cubin with line information, as Triton's are */
enum { FAT_VERSION = 1, WRAPPER_PLAIN = 1, WRAPPER_LINKED = 2 };
enum { ENTRY_PTX = 1, FLAG_LZ4 = 0x2000, FLAG_ZSTD = 0x8000 };

typedef struct {
    uint32_t magic, version;
    const void *fat_binary;
    const void *const *parts; /* of WRAPPER_LINKED: the fat binaries that it was linked from, then NULL */
} wrapper;

typedef struct {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t entries_bytes;
} fat_header;

typedef struct {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t padded_bytes;
    uint32_t packed_bytes, options_offset, code_version, architecture, name_offset, name_bytes;
    uint64_t flags, reserved, unpacked_bytes;
} fat_entry;

typedef struct {
    const char *start;
    size_t length;
} span;

typedef struct {
    span bytes;
    const char *packing; /* NULL for plain text */
    uint64_t unpacked_bytes;
    unsigned architecture;
} ptx;

/* What has been found out about an image so far. */
typedef struct {
    uint64_t hash;
    size_t length;
    ptx ptx;
} findings;

/* Empty unless all of it lies within the whole. */
static span part_of(span whole, uint64_t offset, uint64_t length) {
    bool fits = offset <= whole.length && length <= whole.length - offset;
    return fits ? (span){whole.start + offset, length} : (span){0};
}

static bool read_at(span whole, uint64_t offset, void *value, size_t length) {
    span part = part_of(whole, offset, length);
    if (part.length) memcpy(value, part.start, length);
    return part.length;
}

/* Reads no further than the first byte that differs. */
static bool starts_with(span bytes, const char *prefix) {
    size_t same = 0;
    while (prefix[same] && same < bytes.length && bytes.start[same] == prefix[same]) same++;
    return !prefix[same];
}

static void add_to_hash(findings *found, span bytes) {
    found->length += bytes.length;
    if (bytes.length <= HASHED_WHOLE_BYTES) {
        found->hash = hash_bytes(found->hash, bytes.start, bytes.length);
        return;
    }
    for (size_t i = 0; i < SAMPLES; i++) {
        size_t offset = (bytes.length - SAMPLE_BYTES) * i / (SAMPLES - 1);
        found->hash = hash_bytes(found->hash, bytes.start + offset, SAMPLE_BYTES);
    }
}

/* Keeps the PTX for the newest architecture, and of those the longest. */
static void offer(findings *found, ptx offered) {
    const ptx *held = &found->ptx;
    if (!offered.bytes.length || offered.bytes.length > MAX_SOURCE_BYTES) return;
    if (offered.architecture < held->architecture) return;
    if (offered.architecture > held->architecture || offered.bytes.length > held->bytes.length) found->ptx = offered;
}

static ptx ptx_of_entry(const fat_entry *entry, span payload) {
    ptx code = {.bytes = payload, .architecture = entry->architecture};
    if (entry->flags & (FLAG_LZ4 | FLAG_ZSTD)) {
        code.bytes = part_of(payload, 0, entry->packed_bytes);
        code.packing = entry->flags & FLAG_ZSTD ? "zstd" : "lz4";
        code.unpacked_bytes = entry->unpacked_bytes;
    }
    return code;
}

static void examine_fat_binary(findings *found, span image) {
    fat_header header;
    if (!starts_with(image, FAT_MAGIC) || !read_at(image, 0, &header, sizeof header)) return;
    if (header.version != FAT_VERSION) return;
    span entries = part_of(image, header.header_bytes, header.entries_bytes);
    add_to_hash(found, entries);
    fat_entry entry;
    for (size_t at = 0; read_at(entries, at, &entry, sizeof entry); at += entry.header_bytes + entry.padded_bytes) {
        span payload = part_of(entries, at + entry.header_bytes, entry.padded_bytes);
        if (entry.header_bytes < sizeof entry || !payload.start) return;
        found->hash = hash_bytes(found->hash, &entry, sizeof entry);
        if (entry.kind == ENTRY_PTX) offer(found, ptx_of_entry(&entry, payload));
    }
}

static span in_memory(const void *image) { return (span){image, image ? MAX_IMAGE_BYTES : 0}; }

static void examine_wrapper(findings *found, span image) {
    uint32_t version = 0;
    read_at(image, offsetof(wrapper, version), &version, sizeof version);
    wrapper outer;
    if ((version != WRAPPER_PLAIN && version != WRAPPER_LINKED) || !read_at(image, 0, &outer, sizeof outer)) return;
    examine_fat_binary(found, in_memory(outer.fat_binary));
    if (version != WRAPPER_LINKED || !outer.parts) return;
    for (size_t i = 0; i < MAX_LINKED_PARTS && outer.parts[i]; i++)
        examine_fat_binary(found, in_memory(outer.parts[i]));
}

static bool read_section(span cubin, const Elf64_Ehdr *header, unsigned index, Elf64_Shdr *section) {
    return index < header->e_shnum &&
           read_at(cubin, header->e_shoff + (size_t)index * header->e_shentsize, section, sizeof *section);
}

static void find_ptx_section(findings *found, span cubin, const Elf64_Ehdr *header) {
    Elf64_Shdr section;
    if (!read_section(cubin, header, header->e_shstrndx, &section)) return;
    span names = part_of(cubin, section.sh_offset, section.sh_size);
    for (unsigned i = 0; read_section(cubin, header, i, &section); i++) {
        if (section.sh_type != SHT_PROGBITS) continue;
        if (starts_with(part_of(names, section.sh_name, strlen(PTX_SECTION)), PTX_SECTION))
            offer(found, (ptx){.bytes = part_of(cubin, section.sh_offset, section.sh_size)});
    }
}

/* A cubin ends with its two tables. */
static void examine_cubin(findings *found, span image) {
    Elf64_Ehdr header;
    if (!starts_with(image, ELFMAG "\2") || !read_at(image, 0, &header, sizeof header)) return; /* of 64 bits */
    uint64_t sections_end = header.e_shoff + (uint64_t)header.e_shnum * header.e_shentsize;
    uint64_t segments_end = header.e_phoff + (uint64_t)header.e_phnum * header.e_phentsize;
    span cubin = part_of(image, 0, sections_end > segments_end ? sections_end : segments_end);
    add_to_hash(found, cubin);
    find_ptx_section(found, cubin, &header);
}

/* PTX begins with white space, a comment or a directive, and ends with a zero or with its file. */
static void examine_text(findings *found, span image) {
    if (!image.length || !*image.start || !strchr(" \t\r\n/.#", *image.start)) return;
    span code = {image.start, strnlen(image.start, image.length)};
    add_to_hash(found, code);
    size_t header_bytes = code.length < PTX_HEADER_BYTES ? code.length : PTX_HEADER_BYTES;
    if (memmem(code.start, header_bytes, ".target", strlen(".target"))) offer(found, (ptx){.bytes = code});
}

static void examine(findings *found, span image) {
    if (starts_with(image, FAT_MAGIC))
        examine_fat_binary(found, image);
    else if (starts_with(image, ELFMAG))
        examine_cubin(found, image);
    else
        examine_text(found, image);
}

/* While the governor is far behind, the PTX is left out. The id is the same either way. */
static uint64_t announce(const findings *found) {
    ptx code = found->ptx;
    uint64_t hash = hash_bytes(found->hash, code.bytes.start, code.bytes.length);
    uint64_t id = mix(hash, found->length) | 1;
    if (!link_has_room(code.bytes.length)) code = (ptx){0};
    text message = link_message(OP_BINARY);
    text_print(&message, ",\"id\":%" PRIu64 ",\"hash\":\"%016" PRIx64 "-%zu\"", id, hash, found->length);
    text_print(&message, ",\"is_module\":true,\"bytes\":%zu", code.bytes.length);
    if (code.packing)
        text_print(&message, ",\"packing\":\"%s\",\"unpacked_bytes\":%" PRIu64, code.packing, code.unpacked_bytes);
    link_send_with_bytes(&message, code.bytes.start, code.bytes.length);
    return id;
}

uint64_t image_announce(const void *image) {
    findings found = {0};
    span bytes = in_memory(image);
    if (starts_with(bytes, WRAPPER_MAGIC))
        examine_wrapper(&found, bytes);
    else
        examine(&found, bytes);
    return announce(&found);
}

/* Empty if it cannot be mapped. */
static span map_file(const char *path) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return (span){0};
    off_t length = lseek(file, 0, SEEK_END);
    void *mapped = length > 0 ? mmap(NULL, length, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
    close(file);
    return mapped == MAP_FAILED ? (span){0} : (span){mapped, length};
}

uint64_t image_announce_file(const char *path) {
    int saved_errno = errno;
    findings found = {0};
    span file = map_file(path);
    examine(&found, file);
    if (!found.length) add_to_hash(&found, file.length ? file : (span){path, strlen(path)});
    uint64_t id = announce(&found);
    if (file.length) munmap((void *)file.start, file.length);
    errno = saved_errno;
    return id;
}
