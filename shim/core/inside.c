#include "inside.h"

pthread_key_t inside_key;

__attribute__((constructor)) static void create_key(void) { pthread_key_create(&inside_key, NULL); }
