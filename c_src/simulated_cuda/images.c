/* Finds the kernels in a module's image: PTX, or a fat binary or ELF file with PTX's declarations in it, uncompressed.
 */
#include <ctype.h>
#include <elf.h>

#include "driver.h"

enum { WRAPPER_MAGIC = 0x466243b1 };
static const uint32_t FAT_MAGIC = 0xba55ed50;

typedef struct {
    uint32_t magic, version;
    const void *fat_binary;
} wrapper;

typedef struct {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t content_bytes;
} fat_header;

static bool starts_with(const void *image, uint32_t magic) { return !strncmp(image, (char *)&magic, sizeof magic); }

static size_t image_bytes(const void *image) {
    if (starts_with(image, FAT_MAGIC)) {
        const fat_header *header = image;
        return header->header_bytes + header->content_bytes;
    }
    if (!strncmp(image, ELFMAG, SELFMAG)) {
        const Elf64_Ehdr *header = image;
        return header->e_shoff + header->e_shnum * header->e_shentsize;
    }
    return strlen(image);
}

static const char *after(const char *word, const char *text, const char *end) {
    const char *found = memmem(text, end - text, word, strlen(word));
    return found ? found + strlen(word) : NULL;
}

/* Such as ".u64 name" or ".align 8 .b8 name[24]". */
static void add_parameter(entry *kernel, const char *text) {
    unsigned alignment = 0, bits = 8, length = 1;
    if (sscanf(text, " .align %u .%*c%u %*[^[,)][%u", &alignment, &bits, &length) < 1) sscanf(text, " .%*c%u", &bits);
    if (!alignment) alignment = (bits + 7) / 8;
    size_t i = kernel->parameter_count++, used = i ? kernel->offsets[i - 1] + kernel->sizes[i - 1] : 0;
    if (i == MAX_PARAMETERS || !alignment) misuse("a kernel's parameters cannot be simulated");
    kernel->offsets[i] = (used + alignment - 1) / alignment * alignment;
    kernel->sizes[i] = bits / 8 * length;
}

static entry *read_entry(const char *text, const char *end) {
    static entry *newest;
    entry *kernel = zeroed(sizeof *kernel);
    kernel->older = newest;
    newest = kernel;
    while (text < end && isspace((unsigned char)*text)) text++;
    const char *body = after("{", text, end);
    char *head = strndup(text, (body ? body : end) - text);
    kernel->name = strndup(head, strcspn(head, "({ \t\r\n"));
    kernel->curve = curve_named(kernel->name);
    for (const char *at = head; (at = after(".param", at, at + strlen(at)));) add_parameter(kernel, at);
    free(head);
    return kernel;
}

static CUresult read_entries(const char *text, size_t bytes, const entry **entries) {
    const char *end = text + bytes;
    entry *found = NULL;
    while ((text = after(".entry", text, end))) {
        entry *kernel = read_entry(text, end);
        kernel->next = found;
        found = kernel;
    }
    *entries = found;
    return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}

CUresult entries_of_image(const void *image, const entry **entries) {
    REQUIRE(image);
    if (starts_with(image, WRAPPER_MAGIC)) image = ((const wrapper *)image)->fat_binary;
    return read_entries(image, image_bytes(image), entries);
}

CUresult entries_of_file(const char *path, const entry **entries) {
    REQUIRE(path);
    struct stat status;
    FILE *file = stat(path, &status) ? NULL : fopen(path, "re");
    if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
    char *content = zeroed(status.st_size + 1);
    CUresult result = read_entries(content, fread(content, 1, status.st_size, file), entries);
    free(content);
    fclose(file);
    return result;
}
