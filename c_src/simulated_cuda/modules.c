/* Modules and their functions, which belong to a context; libraries and their kernels, which belong to none. */
#include "driver.h"

struct CUmod_st {
    object object;
    const entry *entries;
    CUlibrary library; /* that it was loaded for, if any */
};

struct CUlib_st {
    object object;
    const entry *entries;
};

struct CUfunc_st {
    object object;
    const entry *entry;
    CUmodule module;
};

struct CUkern_st {
    object object;
    const entry *entry;
    CUlibrary library;
};

static CUresult find_entry(const entry *entries, const char *name, const entry **found) {
    REQUIRE(name);
    for (*found = entries; *found; *found = (*found)->next)
        if (!strcmp((*found)->name, name)) return CUDA_SUCCESS;
    return CUDA_ERROR_NOT_FOUND;
}

static CUresult describe_parameter(const entry *entry, size_t index, size_t *offset, size_t *size) {
    REQUIRE(offset && index < entry->parameter_count);
    *offset = entry->offsets[index];
    if (size) *size = entry->sizes[index];
    return CUDA_SUCCESS;
}

static CUmodule new_module(CUcontext context, const entry *entries, CUlibrary library) {
    CUmodule module = new_object(MODULE, sizeof *module, context);
    module->entries = entries, module->library = library;
    return module;
}

static void free_module(CUmodule module) {
    EACH(CUfunction, function, FUNCTION) {
        if (function->module == module) free_object(function);
    }
    free_object(module);
}

void unload_modules(CUcontext context) {
    EACH(CUmodule, module, MODULE) {
        if (module->object.context == context) free_module(module);
    }
}

static CUmodule module_in(CUcontext context, CUlibrary library) {
    EACH(CUmodule, module, MODULE) {
        if (module->library == library && module->object.context == context) return module;
    }
    return new_module(context, library->entries, library);
}

static CUfunction function_of(CUmodule module, const entry *entry) {
    EACH(CUfunction, function, FUNCTION) {
        if (function->module == module && function->entry == entry) return function;
    }
    CUfunction function = new_object(FUNCTION, sizeof *function, module->object.context);
    function->entry = entry, function->module = module;
    return function;
}

CUfunction function_in(CUcontext context, CUkernel kernel) {
    return function_of(module_in(context, kernel->library), kernel->entry);
}

bool is_kernel(CUfunction function) { return !check_handle(function, KERNEL); }

CUresult entry_to_launch(CUfunction function, CUcontext context, const entry **entry) {
    if (is_kernel(function)) return *entry = ((CUkernel)function)->entry, CUDA_SUCCESS;
    TRY(check_handle(function, FUNCTION));
    *entry = function->entry;
    return function->object.context == context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

/* From the file, if there is a path. */
static CUresult load_module(CUmodule *module, const void *image, const char *path) {
    ENTER();
    REQUIRE(module);
    CUcontext context;
    const entry *entries;
    TRY(current_context(&context));
    TRY(context->fault);
    TRY(path ? entries_of_file(path, &entries) : entries_of_image(image, &entries));
    *module = new_module(context, entries, NULL);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return load_module(module, NULL, path); }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return load_module(module, image, NULL); }
CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) { return load_module(module, image, NULL); }

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
    REQUIRE(!count || (options && values));
    return load_module(module, image, NULL);
}

CUresult cuModuleUnload(CUmodule module) {
    ENTER();
    TRY(check_handle(module, MODULE));
    if (module->library) return CUDA_ERROR_NOT_PERMITTED;
    free_module(module);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER();
    REQUIRE(function);
    const entry *entry;
    TRY(check_handle(module, MODULE));
    TRY(find_entry(module->entries, name, &entry));
    *function = function_of(module, entry);
    return CUDA_SUCCESS;
}

CUresult cuFuncGetModule(CUmodule *module, CUfunction function) {
    ENTER();
    REQUIRE(module);
    TRY(check_handle(function, FUNCTION));
    *module = function->module;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetName(const char **name, CUfunction function) {
    ENTER();
    REQUIRE(name && function);
    TRY(check_handle(function, FUNCTION));
    *name = function->entry->name;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t *offset, size_t *size) {
    ENTER();
    TRY(check_handle(function, FUNCTION));
    return describe_parameter(function->entry, index, offset, size);
}

static CUresult load_library(CUlibrary *library, const void *image, const char *path) {
    ENTER();
    REQUIRE(library);
    const entry *entries;
    TRY(path ? entries_of_file(path, &entries) : entries_of_image(image, &entries));
    *library = new_object(LIBRARY, sizeof **library, NULL);
    (*library)->entries = entries;
    return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options, void **jit_values,
                           unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    REQUIRE((!jit_count || (jit_options && jit_values)) && (!count || (options && values)));
    return load_library(library, image, NULL);
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_options, void **jit_values,
                               unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
    REQUIRE((!jit_count || (jit_options && jit_values)) && (!count || (options && values)));
    return load_library(library, NULL, path);
}

CUresult cuLibraryUnload(CUlibrary library) {
    ENTER();
    TRY(check_handle(library, LIBRARY));
    EACH(CUmodule, module, MODULE) {
        if (module->library == library) free_module(module);
    }
    EACH(CUkernel, kernel, KERNEL) {
        if (kernel->library == library) free_object(kernel);
    }
    free_object(library);
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
    ENTER();
    REQUIRE(kernel);
    const entry *entry;
    TRY(check_handle(library, LIBRARY));
    TRY(find_entry(library->entries, name, &entry));
    EACH(CUkernel, known, KERNEL) {
        if (known->entry == entry) return *kernel = known, CUDA_SUCCESS;
    }
    *kernel = new_object(KERNEL, sizeof **kernel, NULL);
    (*kernel)->entry = entry, (*kernel)->library = library;
    return CUDA_SUCCESS;
}

CUresult cuLibraryGetModule(CUmodule *module, CUlibrary library) {
    ENTER();
    REQUIRE(module);
    CUcontext context;
    TRY(check_handle(library, LIBRARY));
    TRY(current_context(&context));
    *module = module_in(context, library);
    return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
    ENTER();
    REQUIRE(function);
    CUcontext context;
    TRY(check_handle(kernel, KERNEL));
    TRY(current_context(&context));
    *function = function_in(context, kernel);
    return CUDA_SUCCESS;
}

CUresult cuKernelGetLibrary(CUlibrary *library, CUkernel kernel) {
    ENTER();
    REQUIRE(library);
    TRY(check_handle(kernel, KERNEL));
    *library = kernel->library;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetName(const char **name, CUkernel kernel) {
    ENTER();
    REQUIRE(name && kernel);
    TRY(check_handle(kernel, KERNEL));
    *name = kernel->entry->name;
    return CUDA_SUCCESS;
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t *offset, size_t *size) {
    ENTER();
    TRY(check_handle(kernel, KERNEL));
    return describe_parameter(kernel->entry, index, offset, size);
}
