#include "inside.h"

pthread_key_t inside_key;
_Atomic bool inside_has_key;

static void create_key(void) {
    pthread_key_create(&inside_key, NULL);
    inside_has_key = true;
}

void enter_shim(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!inside_has_key) pthread_once(&once, create_key);
    pthread_setspecific(inside_key, &inside_key);
}
