/* For programs that dlopen a loader which ignores layers. This library is found under the loader's name and holds
 * nothing. It depends on the shim and then on the real loader, so dlsym finds the shim's functions first. */
typedef int nothing;
