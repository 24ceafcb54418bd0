/* What dlsym and dlerror tell a program. Built with -DPLACE=N, it is a library that finds the next one's `place`. */
#include <dlfcn.h>
#include <stdio.h>

#ifdef PLACE

int place(void) {
    int (*next)(void) = dlsym(RTLD_NEXT, "place");
    return PLACE + (next ? 10 * next() : 0);
}

#else

int place(void);

static void show(const char *where, void *library, const char *name) {
    void *found = dlsym(library, name);
    printf("%s in %s: %s", name, where, found ? "found" : "absent");
    printf(", %s", dlerror() ? "an error" : "no error");
    printf(", then %s\n", dlerror() ? "an error" : "no error");
}

int main(void) {
    printf("%d\n", place());
    show("a program without the driver", RTLD_DEFAULT, "cuLaunchKernel");
    show("its own handle", dlopen(NULL, RTLD_NOW), "cuLaunchKernel");
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *maths = dlopen("libm.so.6", RTLD_NOW);
    for (const char **name = (const char *[]){"cuLaunchKernel", "cuLaunchKernelEx", "cuInit", "cuNothing", "cos", NULL};
         *name; name++) {
        show("the driver", driver, *name);
        show("libm", maths, *name);
    }
    show("the next", RTLD_NEXT, "place");
    dlsym(maths, "cuLaunchKernel");
    puts(dlerror());
}

#endif
