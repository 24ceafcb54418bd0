/* AddressSanitizer ends a program before main unless its library is the first that was loaded, and a preloaded one
 * comes before it. The shim replaces nothing that the sanitizer does, so the order is harmless. A program's own
 * function of this name hides this one, so clfreq/taps/routes.py sets the option in ASAN_OPTIONS too. */
__attribute__((visibility("default"))) const char *__asan_default_options(void) { return "verify_asan_link_order=0"; }
